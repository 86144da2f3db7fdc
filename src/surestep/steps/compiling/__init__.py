"""`compile=True`. All files but `notices` and `graph_call` import the compiler, which takes seconds."""
