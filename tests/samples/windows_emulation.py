"""Run bertc commands with the restrictions of Windows: `python windows_emulation.py JSON_ARGUMENT_LISTS`.

The restrictions apply to calls from the bertc package only, since other libraries select their Windows code
by `sys.platform`. Start Python with `-X warn_default_encoding`.
"""

import builtins
import errno
import fcntl
import json
import mimetypes
import os
import re
import sys
import warnings
from asyncio import SelectorEventLoop
from types import ModuleType

import psutil

POSIX_MODULES = {"curses", "fcntl", "grp", "posix", "pty", "pwd", "readline", "resource", "syslog", "termios"}
POSIX_ATTRIBUTES = {
    "os": r"fork\w*|register_at_fork|killpg|[gs]et(e?[ug]id|pgid|pgrp|sid|priority)|getloadavg|nice|uname"
    r"|sched_\w+|sysconf|f?pathconf|f?statvfs|[fl]?chown|fchdir|fdatasync|sync|lockf|mkfifo|pipe2|pread|pwrite"
    r"|posix_\w+|sendfile|wait[34]?|\w+xattr|WNOHANG|O_(NOFOLLOW|NONBLOCK|DIRECTORY|CLOEXEC|SYNC)",
    "signal": r"SIG(?!(ABRT|FPE|ILL|INT|SEGV|TERM|_DFL|_IGN)$)\w+|alarm|pause|[gs]etitimer|pthread_\w+"
    r"|sig(interrupt|pending|timedwait|wait\w*)",
    "socket": r"AF_UNIX|SO_REUSEPORT|MSG_DONTWAIT|TCP_(USER_TIMEOUT|CORK)",
    "select": r"e?poll",
    "mmap": r"(MADV|MAP|PROT)_\w+",
    "time": r"clock_\w+|tzset",
}


class RestrictedModule(ModuleType):
    def __getattr__(self, name):
        if re.fullmatch(POSIX_ATTRIBUTES[self.__name__], name):
            raise AttributeError(f"module {self.__name__} has no attribute {name} on Windows")
        return getattr(sys.modules[self.__name__], name)


def is_bertc_module(name):
    return name.partition(".")[0] == "bertc"


def import_restricted(name, globals=None, locals=None, fromlist=(), level=0, *, original=builtins.__import__):
    if is_bertc_module((globals or {}).get("__name__") or ""):
        if name in POSIX_MODULES:
            raise ModuleNotFoundError(f"No module named {name} on Windows", name=name)
        if name in POSIX_ATTRIBUTES:
            return RestrictedModule(name)
    return original(name, globals, locals, fromlist, level)


def is_called_from_bertc():
    """Return whether the nearest caller outside this module and the standard library is in bertc."""
    frame = sys._getframe()
    while frame:
        package = (frame.f_globals.get("__name__") or "").partition(".")[0]
        if package == "importlib" or package not in ("__main__", *sys.stdlib_module_names):
            return is_bertc_module(package)
        frame = frame.f_back
    return False


def require_closed(path):
    prefix = f"{os.path.realpath(path)}/"
    if any(f"{file.path}/".startswith(prefix) for file in psutil.Process().open_files()):
        raise PermissionError(errno.EACCES, "The file is being used by another process", path)


def audit_call(event, arguments):
    audited = ("open", "os.rename", "os.remove", "os.symlink", "os.fork")
    if event not in audited or not is_called_from_bertc():
        return
    if event in ("os.symlink", "os.fork"):
        raise OSError(errno.EINVAL, f"{event} is unavailable on Windows")
    for path in arguments[: 2 if event == "os.rename" else 1]:
        if isinstance(path, str | os.PathLike):
            if re.search(r'^/(dev|proc)/|[<>:"|?*]', os.fspath(path)):
                raise OSError(errno.EINVAL, "The path is invalid on Windows", path)
            if event != "open":
                require_closed(path)


def fsync_writable(descriptor, *, original=os.fsync):
    if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
        raise OSError(errno.EBADF, "Bad file descriptor")
    original(descriptor)


def rename_without_replacing(source, destination):
    if os.path.lexists(destination):
        raise FileExistsError(errno.EEXIST, "Cannot create a file when that file already exists", destination)
    os.replace(source, destination)  # noqa: PTH105


def add_signal_handler(*_):
    raise NotImplementedError


def restrict_process():
    builtins.__import__ = import_restricted
    os.fsync, os.rename = fsync_writable, rename_without_replacing
    SelectorEventLoop.add_signal_handler = add_signal_handler
    sys.addaudithook(audit_call)
    warnings.filterwarnings("error", category=EncodingWarning, module="bertc")
    for suffix in (".js", ".css", ".html"):
        mimetypes.add_type("text/plain", suffix)
    # Redirected streams have the ANSI code page.
    sys.stdin.reconfigure(encoding="cp1252")
    sys.stdout.reconfigure(encoding="cp1252", newline="\r\n")
    sys.stderr.reconfigure(encoding="cp1252", errors="backslashreplace")


if __name__ == "__main__":
    restrict_process()
    from bertc.cli import main

    for command in json.loads(sys.argv[1]):
        sys.argv[1:] = command
        try:
            main()
        except SystemExit as exit_request:
            if exit_request.code:
                raise
