/* For LD_PRELOAD: a slow disk, a wall clock that can be set, and no room for another task.
 *
 * Each is steered by a file in the folder $FAKE_LIBC, which holds one number:
 *   fsync, rename, opendir,
 *   open                     milliseconds that the call takes on $NODETALLY_STATE_DIR; the call
 *                            goes on at once when the file is removed, and leaves `<name>.entered`
 *   fsync_errno              what fsync fails with
 *   clock                    seconds that are added to CLOCK_REALTIME
 *   daemon_threads,
 *   worker_threads           one more than the threads that such a process may start
 *   fork_errno               what fork and vfork fail with
 */
#define _GNU_SOURCE
#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#define REAL(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))

static int open_control(const char *name, const char *suffix, int flags) {
    char path[4096];
    snprintf(path, sizeof path, "%s/%s%s", getenv("FAKE_LIBC"), name, suffix);
    return open(path, flags | O_CLOEXEC, 0644);
}

static long setting(const char *name) {
    char text[32] = "";
    int file = open_control(name, "", O_RDONLY);
    if (file < 0) return 0;
    read(file, text, sizeof text - 1);
    close(file);
    return atol(text);
}

static void delay(const char *name, const char *path) {
    if ((path && !strstr(path, getenv("NODETALLY_STATE_DIR"))) || !setting(name)) return;
    close(open_control(name, ".entered", O_WRONLY | O_CREAT));
    for (long waited = 0; waited < setting(name); waited += 10) usleep(10000);
}

int fsync(int file) {
    delay("fsync", NULL);
    if ((errno = setting("fsync_errno"))) return -1;
    return REAL(fsync)(file);
}

int rename(const char *from, const char *to) {
    delay("rename", to);
    return REAL(rename)(from, to);
}

DIR *opendir(const char *path) {
    delay("opendir", path);
    return REAL(opendir)(path);
}

int open64(const char *path, int flags, ...) {
    __builtin_va_list rest;
    __builtin_va_start(rest, flags);
    delay("open", path);
    return REAL(open64)(path, flags, __builtin_va_arg(rest, int));
}

static int is_worker(void) {
    char words[4096] = "";
    int file = open("/proc/self/cmdline", O_RDONLY);
    ssize_t size = read(file, words, sizeof words);
    close(file);
    return size > 0 && memmem(words, size, "nodetally_probes", 16);
}

/* At a cgroup's pids.max, or at RLIMIT_NPROC, both of these fail with EAGAIN. */
int pthread_create(pthread_t *thread, const pthread_attr_t *how, void *(*run)(void *), void *argument) {
    static int started;
    long limit = setting(is_worker() ? "worker_threads" : "daemon_threads");
    if (limit && started + 1 >= limit) return EAGAIN;
    return started++, REAL(pthread_create)(thread, how, run, argument);
}

pid_t fork(void) { return (errno = setting("fork_errno")) ? -1 : REAL(fork)(); }
/* The real vfork cannot be wrapped, since its child would return through this frame. */
pid_t vfork(void) { return fork(); }

int clock_gettime(clockid_t clock, struct timespec *now) {
    int result = REAL(clock_gettime)(clock, now);
    if (clock == CLOCK_REALTIME) now->tv_sec += setting("clock");
    return result;
}
