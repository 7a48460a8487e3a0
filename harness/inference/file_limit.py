"""The process's limit on open files (RLIMIT_NOFILE). Each request in flight holds one file descriptor."""

import sys

_PREFERRED_FILE_LIMIT = 8192
_RESERVED_FILES = 128  # for the cache, the locks and the imports


def get_max_connections() -> int:
    """Return how many connections one command may open under the current soft limit.

    That is half of the unreserved descriptors, so that a command on a second thread has as many.
    """
    file_limit = _PREFERRED_FILE_LIMIT
    if sys.platform != "win32":
        import resource

        soft_limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        if soft_limit != resource.RLIM_INFINITY:
            file_limit = min(file_limit, soft_limit)
    return (file_limit - _RESERVED_FILES) // 2


def raise_file_limit() -> None:
    """Raise the soft limit to `_PREFERRED_FILE_LIMIT`, or to the hard limit if that is lower.

    This changes the whole process, so only the CLI calls it.
    """
    if sys.platform == "win32":
        return
    import resource

    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    new_limit = _PREFERRED_FILE_LIMIT
    if hard_limit != resource.RLIM_INFINITY:
        new_limit = min(new_limit, hard_limit)
    if soft_limit != resource.RLIM_INFINITY and soft_limit < new_limit:
        resource.setrlimit(resource.RLIMIT_NOFILE, (new_limit, hard_limit))
