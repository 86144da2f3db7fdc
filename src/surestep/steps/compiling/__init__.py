"""`compile=True`. Importing any of these files imports the compiler."""
