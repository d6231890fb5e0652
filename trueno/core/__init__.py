"""What everything else stands on: errors, files, settings and the table of dtypes."""
