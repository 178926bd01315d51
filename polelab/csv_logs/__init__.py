"""Read logs from CSV files written by the lab, a spreadsheet or another program."""
