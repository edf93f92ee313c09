"""The kinds of task (ratings, given pairs and top-N lists), and the parts that make up each."""
