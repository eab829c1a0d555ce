"""A backend in a process of its own. `process` is the parent's end, `session` the child's."""
