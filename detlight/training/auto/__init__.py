"""What `auto` comes to: values chosen from the data and the machine."""
