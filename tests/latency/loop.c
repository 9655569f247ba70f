/* A loop to measure: loop PACE PERIOD_US SECONDS WORK_US [BLOCK_US [STALL_US [TASK SOCKET]]]
 *
 * It prints, for each cycle, the microseconds from its due time to its end. A cycle works, then sleeps for
 * BLOCK_US. One cycle, at two thirds of the run, works STALL_US more. With TASK it sends one datagram a cycle.
 * The pace `alternate` is `absolute`, with work in every other cycle only.
 */
#define _GNU_SOURCE
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/timerfd.h>
#include <sys/un.h>
#include <time.h>
#include <unistd.h>

static clockid_t clock_id = CLOCK_MONOTONIC;
static int64_t responses[1 << 20];

static int64_t now(void)
{
    struct timespec t;
    clock_gettime(clock_id, &t);
    return t.tv_sec * 1000000000LL + t.tv_nsec;
}

static struct timespec spec(int64_t ns) { return (struct timespec){ns / 1000000000, ns % 1000000000}; }

static void sleep_ns(int flags, int64_t ns)
{
    struct timespec t = spec(ns);
    clock_nanosleep(clock_id, flags, &t, NULL);
}

static void work(int64_t ns)
{
    for (int64_t until = now() + ns; now() < until;)
        continue;
}

int main(int argc, char **argv)
{
    const char *pace = argv[1];
    int64_t period = atof(argv[2]) * 1e3, length = atof(argv[3]) * 1e9, busy = atof(argv[4]) * 1e3;
    int64_t block = argc > 5 ? atof(argv[5]) * 1e3 : 0, stall = argc > 6 ? atof(argv[6]) * 1e3 : 0;
    struct sockaddr_un address = {AF_UNIX, ""};
    int report = socket(AF_UNIX, SOCK_DGRAM | SOCK_NONBLOCK, 0), timer = timerfd_create(clock_id, 0), count = 0;
    if (argc > 8)
        strncpy(address.sun_path, argv[8], sizeof address.sun_path - 1);
    if (!strcmp(pace, "realtime"))
        clock_id = CLOCK_REALTIME;
    prctl(PR_SET_TIMERSLACK, 1);

    int64_t start = now(), due = start;
    if (!strcmp(pace, "timerfd"))
        timerfd_settime(timer, TFD_TIMER_ABSTIME, &(struct itimerspec){spec(period), spec(due + period)}, NULL);
    while (now() < start + length && count < 1 << 20) {
        due += period;
        if (!strcmp(pace, "timerfd")) {
            uint64_t expiries;
            if (read(timer, &expiries, sizeof expiries) > 0)
                due += (expiries - 1) * period;
        } else if (!strcmp(pace, "usleep") || !strcmp(pace, "random")) {
            int64_t pause = !strcmp(pace, "usleep") ? period : period / 4 + random() % (2 * period);
            due = now() + pause;
            sleep_ns(0, pause);
        } else if (!strcmp(pace, "rest")) {
            int64_t rest = due - now();
            if (rest > 0)
                sleep_ns(0, rest);
        } else {
            sleep_ns(TIMER_ABSTIME, due);
        }
        work(!strcmp(pace, "alternate") && count % 2 ? 0 : busy);
        if (block)
            sleep_ns(0, block);
        if (stall && now() > start + length * 2 / 3) {
            work(stall);
            stall = 0;
        }
        responses[count++] = now() - due;
        if (argc > 8) {
            char line[300];
            int size = snprintf(line, sizeof line, "%s %.3f\n", argv[7], responses[count - 1] / 1e3);
            sendto(report, line, size, 0, (struct sockaddr *)&address, sizeof address);
        }
    }
    sleep_ns(0, 1000000); /* Ends the last cycle before the printing begins. */
    for (int i = 0; i < count; i++)
        printf("%.3f\n", responses[i] / 1e3);
    return 0;
}
