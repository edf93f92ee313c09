"""Reading a competition's files, and writing submissions. `loading.py` is the way in."""
