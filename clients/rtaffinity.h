/* Report a loop's own latency to rtaffinity. One header for C99 and C++, with nothing to link.
 *
 *     static struct rtaffinity reporter;
 *     rtaffinity_open(&reporter, "control", NULL);     before the loop
 *     rtaffinity_record(&reporter, latency_ns);        in the loop
 *     rtaffinity_close(&reporter);
 *
 * No call blocks or allocates, and errno is kept in the loop. Give each thread a reporter of its own.
 * What the socket does not take waits in a fixed ring, for a second at most. The daemon is told how many
 * samples were dropped, so that a gap cannot pass for a good window. It may start later, or restart.
 * With a strict -std=c99, define _POSIX_C_SOURCE as 200809L.
 */
#ifndef RTAFFINITY_H
#define RTAFFINITY_H

#include <errno.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <time.h>
#include <unistd.h>

#ifndef RTAFFINITY_CAPACITY
#define RTAFFINITY_CAPACITY 8192 /* Samples, of 16 bytes each. */
#endif

#define RTAFFINITY_SEND_EVERY_NS_ INT64_C(20000000)
#define RTAFFINITY_STALE_AFTER_NS_ INT64_C(1000000000)
#define RTAFFINITY_MAX_LATENCY_NS_ INT64_C(1000000000000000)
#define RTAFFINITY_BATCH_ 128
#define RTAFFINITY_NUMBER_BYTES_ 32 /* The longest rest of a line, after the task's name. */

struct rtaffinity {
    uint64_t dropped; /* Samples that will never reach the daemon. The other fields are private. */
    uint64_t untold_drops, oldest, next;
    int64_t send_at_ns;
    int socket, refused;
    size_t task_length;
    char task[256];
    struct sockaddr_un address;
    /* Small enough for the kernel to take it from a cache of single pages. */
    char datagram[3072];
    struct {
        int64_t latency_ns, recorded_ns;
    } ring[RTAFFINITY_CAPACITY];
};

static inline int64_t rtaffinity_now_ns_(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * INT64_C(1000000000) + now.tv_nsec;
}

/* Not printf, which may allocate, take a lock or write a decimal comma. */
static inline char *rtaffinity_line_(const struct rtaffinity *r, char *end, const char *prefix,
                                     uint64_t number, int decimals)
{
    char digits[20];
    int count = 0;
    memcpy(end, r->task, r->task_length);
    end += r->task_length;
    while (*prefix)
        *end++ = *prefix++;
    for (; number || count <= decimals; number /= 10)
        digits[count++] = (char)('0' + number % 10);
    while (count) {
        if (count == decimals)
            *end++ = '.';
        *end++ = digits[--count];
    }
    *end++ = '\n';
    return end;
}

static inline void rtaffinity_drop_oldest_(struct rtaffinity *r)
{
    r->oldest++;
    r->dropped++;
    r->untold_drops++;
}

/* Sends one datagram. Returns 0 if there was nothing to send, or it was refused. */
static inline int rtaffinity_send_(struct rtaffinity *r, int64_t now_ns)
{
    const char *last_line = r->datagram + sizeof r->datagram - r->task_length - RTAFFINITY_NUMBER_BYTES_;
    char *end = r->datagram;
    int callers_errno = errno;
    uint64_t sample;

    r->send_at_ns = now_ns + RTAFFINITY_SEND_EVERY_NS_;
    while (r->refused && r->oldest != r->next &&
           r->ring[r->oldest % RTAFFINITY_CAPACITY].recorded_ns < now_ns - RTAFFINITY_STALE_AFTER_NS_)
        rtaffinity_drop_oldest_(r);
    if (r->untold_drops)
        end = rtaffinity_line_(r, end, " lost=", r->untold_drops, 0);
    for (sample = r->oldest; sample != r->next && end <= last_line; sample++)
        end = rtaffinity_line_(r, end, " ", (uint64_t)r->ring[sample % RTAFFINITY_CAPACITY].latency_ns, 3);
    if (end == r->datagram)
        return 0;

    r->refused = sendto(r->socket, r->datagram, (size_t)(end - r->datagram), MSG_DONTWAIT | MSG_NOSIGNAL,
                        (const struct sockaddr *)&r->address, sizeof r->address) < 0;
    if (!r->refused) {
        r->oldest = sample;
        r->untold_drops = 0;
        if (r->oldest != r->next)
            r->send_at_ns = now_ns; /* A backlog leaves at one datagram a call. */
    } else if (errno == ENOENT || errno == ECONNREFUSED) {
        r->untold_drops = 0; /* No daemon is measuring, so no window has a gap. */
    }
    errno = callers_errno;
    return !r->refused;
}

/* `path` is the daemon's socket, or NULL for latency.sock in $RTAFFINITY_RUN_DIR or /run/rtaffinity.
 * Returns 0, or -1 with errno set. The other calls are harmless even after a failure. */
static inline int rtaffinity_open(struct rtaffinity *r, const char *task, const char *path)
{
    const char *run_dir = getenv("RTAFFINITY_RUN_DIR");
    int path_length;

    memset(r, 0, sizeof *r); /* Also takes the page faults before the loop does. */
    r->socket = -1;
    if (!*task || strlen(task) >= sizeof r->task || strpbrk(task, "\r\n")) {
        errno = EINVAL;
        return -1;
    }
    r->task_length = strlen(task);
    memcpy(r->task, task, r->task_length);
    if (!run_dir || !*run_dir)
        run_dir = "/run/rtaffinity";
    r->address.sun_family = AF_UNIX;
    path_length = snprintf(r->address.sun_path, sizeof r->address.sun_path, "%s%s", path ? path : run_dir,
                           path ? "" : "/latency.sock");
    if (path_length < 0 || (size_t)path_length >= sizeof r->address.sun_path) {
        errno = ENAMETOOLONG;
        return -1;
    }
    r->socket = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    return r->socket < 0 ? -1 : 0;
}

/* Adds a sample, in nanoseconds; being early counts as 0. Makes one system call at most. */
static inline void rtaffinity_record(struct rtaffinity *r, int64_t latency_ns)
{
    int64_t now_ns = rtaffinity_now_ns_();

    if (r->next - r->oldest == RTAFFINITY_CAPACITY)
        rtaffinity_drop_oldest_(r);
    if (latency_ns > RTAFFINITY_MAX_LATENCY_NS_)
        latency_ns = RTAFFINITY_MAX_LATENCY_NS_;
    r->ring[r->next % RTAFFINITY_CAPACITY].latency_ns = latency_ns < 0 ? 0 : latency_ns;
    r->ring[r->next++ % RTAFFINITY_CAPACITY].recorded_ns = now_ns;
    if (now_ns >= r->send_at_ns || (r->next - r->oldest >= RTAFFINITY_BATCH_ && !r->refused))
        rtaffinity_send_(r, now_ns);
}

/* Sends what waits, as a loop should before it pauses. Returns 1 if nothing is left. */
static inline int rtaffinity_flush(struct rtaffinity *r)
{
    while (rtaffinity_send_(r, rtaffinity_now_ns_()))
        continue;
    return r->oldest == r->next;
}

static inline void rtaffinity_close(struct rtaffinity *r)
{
    if (r->socket < 0)
        return;
    rtaffinity_flush(r);
    close(r->socket);
    r->socket = -1;
}

#endif
