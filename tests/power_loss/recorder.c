/* Preloaded into a run, this appends each change under $POWER_LOSS_ROOT to $POWER_LOSS_TRACE. For 64-bit Linux.
 *
 * A change and its record are made under one lock, so the trace has the true order. trace.py describes the records.
 */
#define _GNU_SOURCE
#include <fcntl.h>
#include <libgen.h>
#include <limits.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

#define ALSO(name, same) extern __typeof__(name) same __attribute__((alias(#name)))
#define LOCKED __attribute__((cleanup(unlock))) int held = pthread_mutex_lock(&lock)
#define MAX_MAPS 64
#define PAGE 4096

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static const char *root;
static int trace, exits_at_sync;
static struct map { char *start, *seen; size_t size; uint64_t inode, offset; } maps[MAX_MAPS];

static void unlock(int *held) { pthread_mutex_unlock(&lock); }

__attribute__((constructor)) static void start(void) {
    trace = syscall(SYS_openat, AT_FDCWD, getenv("POWER_LOSS_TRACE"), O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0600);
    root = getenv("POWER_LOSS_ROOT");
}

static void record(char kind, uint64_t inode, uint64_t number, const void *data, size_t size) {
    uint64_t head[] = {kind, inode, number, size};
    struct iovec parts[] = {{head, sizeof head}, {(void *)data, size}};
    if (syscall(SYS_writev, trace, parts, 2) != (long)(sizeof head + size)) abort();
}

/* A descriptor's inode if it is under the root, or 0. Asking the kernel each time also covers duplicates. */
static uint64_t watched(int fd) {
    struct stat status;
    char link[32], path[PATH_MAX] = "";
    if (!root || fstat(fd, &status) || !(S_ISREG(status.st_mode) || S_ISDIR(status.st_mode))) return 0;
    snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
    size_t length = strlen(root);
    if (readlink(link, path, sizeof path - 1) < 0 || strncmp(path, root, length)) return 0;
    return path[length] == '/' || !path[length] ? status.st_ino : 0;
}

/* The same for the directory that holds a path. It also gives the path's last name. */
static uint64_t watched_parent(int at, const char *path, char name[PATH_MAX]) {
    char copy[PATH_MAX];
    snprintf(copy, PATH_MAX, "%s", path);
    strcpy(name, basename(copy));
    int fd = syscall(SYS_openat, at, dirname(copy), O_PATH | O_CLOEXEC);
    if (fd < 0) return 0;
    uint64_t inode = watched(fd);
    close(fd);
    return inode;
}

static void record_entry(char kind, int at, const char *path) {
    char name[PATH_MAX];
    struct stat status = {0};
    uint64_t parent = watched_parent(at, path, name);
    if (!parent) return;
    fstatat(at, path, &status, AT_SYMLINK_NOFOLLOW);
    record(kind, parent, status.st_ino, name, strlen(name));
}

/* What the run calls by name. */

void record_note(const char *text) {
    LOCKED;
    record('n', 0, 0, text, strlen(text));
}

void exit_at_next_sync(void) { exits_at_sync = 1; }

/* Directories. */

int openat(int at, const char *path, int flags, ...) {
    va_list rest;
    va_start(rest, flags);
    mode_t mode = flags & O_CREAT || (flags & O_TMPFILE) == O_TMPFILE ? va_arg(rest, mode_t) : 0;
    va_end(rest);
    if (!(flags & (O_CREAT | O_TRUNC))) return syscall(SYS_openat, at, path, flags, mode);
    LOCKED;
    int is_new = faccessat(at, path, F_OK, 0), fd = syscall(SYS_openat, at, path, flags, mode);
    uint64_t inode = fd < 0 ? 0 : watched(fd);
    if (inode && is_new) record_entry('c', at, path);
    else if (inode && flags & O_TRUNC) record('t', inode, 0, NULL, 0);
    return fd;
}

int open(const char *path, int flags, ...) {
    va_list rest;
    va_start(rest, flags);
    mode_t mode = flags & O_CREAT || (flags & O_TMPFILE) == O_TMPFILE ? va_arg(rest, mode_t) : 0;
    va_end(rest);
    return openat(AT_FDCWD, path, flags, mode);
}

int mkdirat(int at, const char *path, mode_t mode) {
    LOCKED;
    if (syscall(SYS_mkdirat, at, path, mode)) return -1;
    record_entry('d', at, path);
    return 0;
}

int linkat(int old_at, const char *old, int at, const char *path, int flags) {
    LOCKED;
    if (syscall(SYS_linkat, old_at, old, at, path, flags)) return -1;
    record_entry('l', at, path);
    return 0;
}

int unlinkat(int at, const char *path, int flags) {
    LOCKED;
    if (syscall(SYS_unlinkat, at, path, flags)) return -1;
    record_entry('u', at, path);
    return 0;
}

int renameat2(int old_at, const char *old, int at, const char *path, unsigned flags) {
    char old_name[PATH_MAX], name[PATH_MAX], both[2 * PATH_MAX];
    LOCKED;
    if (syscall(SYS_renameat2, old_at, old, at, path, flags)) return -1;
    uint64_t from = watched_parent(old_at, old, old_name), to = watched_parent(at, path, name);
    if (from || to) record('r', from, to, both, sprintf(both, "%s/%s", old_name, name));
    return 0;
}

int creat(const char *path, mode_t mode) { return open(path, O_CREAT | O_WRONLY | O_TRUNC, mode); }
int mkdir(const char *path, mode_t mode) { return mkdirat(AT_FDCWD, path, mode); }
int link(const char *old, const char *path) { return linkat(AT_FDCWD, old, AT_FDCWD, path, 0); }
int unlink(const char *path) { return unlinkat(AT_FDCWD, path, 0); }
int rmdir(const char *path) { return unlinkat(AT_FDCWD, path, AT_REMOVEDIR); }
int renameat(int old_at, const char *old, int at, const char *path) { return renameat2(old_at, old, at, path, 0); }
int rename(const char *old, const char *path) { return renameat(AT_FDCWD, old, AT_FDCWD, path); }

/* Contents. An offset of -1 is the descriptor's own. */

ssize_t pwritev2(int fd, const struct iovec *parts, int count, off_t offset, int flags) {
    uint64_t inode = watched(fd);
    if (!inode) return syscall(SYS_pwritev2, fd, parts, count, offset, 0L, flags);
    LOCKED;
    struct stat before;
    int mode = fcntl(fd, F_GETFL);
    fstat(fd, &before);
    off_t at = mode & O_APPEND || flags & RWF_APPEND ? before.st_size : offset < 0 ? lseek(fd, 0, SEEK_CUR) : offset;
    ssize_t written = syscall(SYS_pwritev2, fd, parts, count, offset, 0L, flags);
    for (ssize_t done = 0; done < written; parts++) {
        size_t size = parts->iov_len < (size_t)(written - done) ? parts->iov_len : (size_t)(written - done);
        record('w', inode, at + done, parts->iov_base, size);
        if (mode & O_DSYNC || flags & (RWF_DSYNC | RWF_SYNC)) record('f', inode, 0, NULL, 0);
        done += size;
    }
    return written;
}

int ftruncate(int fd, off_t size) {
    LOCKED;
    if (syscall(SYS_ftruncate, fd, size)) return -1;
    uint64_t inode = watched(fd);
    if (inode) record('t', inode, size, NULL, 0);
    return 0;
}

ssize_t pwritev(int fd, const struct iovec *parts, int count, off_t at) { return pwritev2(fd, parts, count, at, 0); }
ssize_t writev(int fd, const struct iovec *parts, int count) { return pwritev(fd, parts, count, -1); }
ssize_t write(int fd, const void *data, size_t size) { return pwrite(fd, data, size, -1); }

ssize_t pwrite(int fd, const void *data, size_t size, off_t offset) {
    return pwritev(fd, &(struct iovec){(void *)data, size}, 1, offset);
}

/* Stores to a shared map make no call. They are found by comparison, at each sync and when the map ends. */

static void record_stores(struct map *map) {
    for (size_t at = 0; map->start && at < map->size; at += PAGE) {
        size_t size = map->size - at < PAGE ? map->size - at : PAGE;
        if (memcmp(map->seen + at, map->start + at, size))
            record('w', map->inode, map->offset + at, memcpy(map->seen + at, map->start + at, size), size);
    }
}

void *mmap(void *hint, size_t size, int protection, int flags, int fd, off_t offset) {
    char *start = (char *)syscall(SYS_mmap, hint, size, protection, flags, fd, offset);
    uint64_t inode = start != MAP_FAILED && flags & MAP_SHARED && protection & PROT_WRITE ? watched(fd) : 0;
    if (!inode) return start;
    LOCKED;
    struct map *map = maps;
    while (map->start)
        if (++map == maps + MAX_MAPS) abort();
    *map = (struct map){start, memcpy(malloc(size), start, size), size, inode, offset};
    return start;
}

int munmap(void *start, size_t size) {
    LOCKED;
    for (struct map *map = maps; map < maps + MAX_MAPS; map++)
        if (map->start == start) {
            record_stores(map);
            free(map->seen);
            map->start = NULL;
        }
    return syscall(SYS_munmap, start, size);
}

int msync(void *start, size_t size, int flags) {
    LOCKED;
    if (syscall(SYS_msync, start, size, flags)) return -1;
    for (struct map *map = maps; map < maps + MAX_MAPS; map++)
        if (map->start == start && map->size <= size && flags & MS_SYNC) {
            record_stores(map);
            record('s', map->inode, lseek(trace, 0, SEEK_END), NULL, 0);
        }
    return 0;
}

/* A sync covers what came before its start, and counts from its end. It is slow and holds no lock, so that an
 * acknowledgement that does not wait for it comes first in the trace. */

static off_t begin_sync(void) {
    LOCKED;
    for (struct map *map = maps; map < maps + MAX_MAPS; map++) record_stores(map);
    if (exits_at_sync) _exit(0);
    return lseek(trace, 0, SEEK_END);
}

static int sync_by(long call, int fd) {
    uint64_t inode = watched(fd);
    if (!inode) return syscall(call, fd);
    off_t began = begin_sync();
    usleep(1000);
    if (syscall(call, fd)) return -1;
    LOCKED;
    record('s', inode, began, NULL, 0);
    return 0;
}

int fsync(int fd) { return sync_by(SYS_fsync, fd); }
int fdatasync(int fd) { return sync_by(SYS_fdatasync, fd); }

ALSO(open, open64);
ALSO(openat, openat64);
ALSO(creat, creat64);
ALSO(pwrite, pwrite64);
ALSO(pwritev, pwritev64);
ALSO(pwritev2, pwritev64v2);
ALSO(ftruncate, ftruncate64);
ALSO(mmap, mmap64);
