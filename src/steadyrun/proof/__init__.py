"""Evidence that a run resumes exactly, and the names of what stands in the way."""
