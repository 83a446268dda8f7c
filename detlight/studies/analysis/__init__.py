"""From finished runs to differences, their intervals and the verdicts."""
