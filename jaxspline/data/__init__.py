"""The one way in for data: arrays, tables, dates, origins, absent rows and padding."""
