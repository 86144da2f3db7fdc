"""`compile=True`. All files but `notices` and `part` import the compiler, which takes seconds."""
