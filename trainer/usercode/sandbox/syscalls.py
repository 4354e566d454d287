"""The system calls that a sandboxed program may make, as a seccomp filter. Any other fails with EPERM."""

import errno
import functools
import os
import tempfile

# Landlock decides which files these reach. It has no say in chmod, chown, utime or extended attributes, and
# before Linux 6.2 none in truncate, so those are left out.
_FILES = """
    access chdir close close_range copy_file_range creat dup dup2 dup3 faccessat faccessat2 fadvise64 fchdir
    fdatasync flock fstat fsync ftruncate getcwd getdents getdents64 lseek lstat mkdir mkdirat newfstatat
    pread64 pwrite64 read readlink readlinkat readv rename renameat renameat2 rmdir sendfile stat statx umask
    unlink unlinkat write writev
"""
_MEMORY = "brk mmap mprotect mremap msync munmap"
_THREADS = """
    exit exit_group futex membarrier restart_syscall rseq sched_getaffinity sched_yield set_robust_list
    set_tid_address
"""
# A program may handle signals and set its own alarm. It may send none.
_SIGNALS = """
    alarm getitimer pause rt_sigaction rt_sigpending rt_sigprocmask rt_sigreturn rt_sigsuspend rt_sigtimedwait
    setitimer sigaltstack
"""
# asyncio needs these, and they reach only the pipes and socket pairs that the program has made.
_EVENTS = """
    epoll_create epoll_create1 epoll_ctl epoll_pwait epoll_wait eventfd2 getsockname pipe pipe2 poll ppoll
    pselect6 recvfrom select sendto
"""
_FACTS = """
    clock_getres clock_gettime clock_nanosleep getcpu getegid geteuid getgid getpid getppid getrandom
    getrlimit getrusage gettid gettimeofday getuid nanosleep sysinfo time times uname
"""
ALLOWED = " ".join((_FILES, _MEMORY, _THREADS, _SIGNALS, _EVENTS, _FACTS)).split()

_CLONE_THREAD, _CLONE_NAMESPACES = 0x10000, 0x7E020000
_MADV_HWPOISON = 100  # from here on, the advice is root's way to take memory out of use


@functools.cache
def compiled_filter() -> bytes:
    """Return the filter as a BPF program. It is compiled once, since loading libseccomp starts processes."""
    import fcntl
    import resource
    import socket
    import termios

    import pyseccomp  # type: ignore[import-untyped]
    from pyseccomp import EQ, LT, MASKED_EQ, Arg

    rules = pyseccomp.SyscallFilter(pyseccomp.ERRNO(errno.EPERM))

    def allow(name: str, *conditions: Arg) -> None:
        if pyseccomp.resolve_syscall(pyseccomp.Arch.NATIVE, name) >= 0:  # Arm lacks the older calls
            rules.add_rule(pyseccomp.ALLOW, name, *conditions)

    for name in ALLOWED:
        allow(name)
    # Before Linux 6.2, Landlock would let O_RDONLY | O_TRUNC empty any file that can be read.
    for name, flags in (("open", 1), ("openat", 2)):
        allow(name, Arg(flags, MASKED_EQ, os.O_TRUNC, 0))
        for mode in (os.O_WRONLY, os.O_RDWR):
            allow(name, Arg(flags, MASKED_EQ, os.O_ACCMODE, mode))
    allow("clone", Arg(0, MASKED_EQ, _CLONE_THREAD | _CLONE_NAMESPACES, _CLONE_THREAD))
    # A filter cannot read clone3's flags. This error has the C library fall back to clone.
    rules.add_rule(pyseccomp.ERRNO(errno.ENOSYS), "clone3")
    # A pair of datagram sockets could send to any socket that has a name.
    allow("socketpair", Arg(0, EQ, socket.AF_UNIX), Arg(1, MASKED_EQ, 0xF, socket.SOCK_STREAM))
    # F_SETOWN is not among these, since it has the kernel signal another process.
    for command in ("DUPFD", "DUPFD_CLOEXEC", "GETFD", "SETFD", "GETFL", "SETFL", "GETLK", "SETLK", "SETLKW"):
        allow("fcntl", Arg(1, EQ, getattr(fcntl, f"F_{command}")))
    for request in ("TCGETS", "TIOCGWINSZ", "FIOCLEX", "FIONCLEX", "FIONBIO", "FIONREAD"):
        allow("ioctl", Arg(1, EQ, getattr(termios, request)))
    allow("madvise", Arg(2, LT, _MADV_HWPOISON))
    # Root could raise its own limits. Contest programs set that of the stack, which counts as memory anyway.
    allow("prlimit64", Arg(0, EQ, 0), Arg(2, EQ, 0))
    allow("prlimit64", Arg(0, EQ, 0), Arg(1, EQ, resource.RLIMIT_STACK))
    with tempfile.TemporaryFile() as file:
        rules.export_bpf(file)
        file.seek(0)
        return file.read()
