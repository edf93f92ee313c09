"""Writing a submission, with the sample as its template."""
