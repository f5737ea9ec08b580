"""Whether `tune` wins on data that it never saw, and how soon."""
