"""What people look at: tables, plots and drawn boxes."""
