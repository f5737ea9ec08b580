"""Host tools that bring many curves to the fitters: padding, and chunks of data on disk."""
