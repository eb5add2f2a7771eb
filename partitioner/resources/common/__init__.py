"""Types and kinds of setting that several resources use."""
