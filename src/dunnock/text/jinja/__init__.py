"""Running a Jinja template that is not trusted."""
