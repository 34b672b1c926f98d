/* Pauses in a wait for another rank, which Ctrl-C and pytest-timeout can end.
 *
 * Python runs a signal's handler only in the main thread, and only when asked. So a wait in that
 * thread asks. A wait in a backward pass holds up the main thread where it cannot be asked, so it
 * gives up on seeing the signal itself, and the handler runs once backward() has failed. */
#include "collectives.h"
#include <pthread.h>
#include <signal.h>
#include <sys/syscall.h>
#include <unistd.h>

/* torch turns NCCL's failure into an error of its own, so the handler's is raised just after that.
 * The caller may hold the GIL, which a timer's thread needs. */
static bool pause_and_run_handlers(unsigned microseconds) {
    int state = PYTHON(int, PyGILState_Ensure)();
    void *thread = PYTHON(void *, PyEval_SaveThread)();
    usleep(microseconds);
    PYTHON(void, PyEval_RestoreThread)(thread);
    if (!python_will_raise() && PYTHON(int, PyErr_CheckSignals)()) python_raise_later();
    PYTHON(void, PyGILState_Release)(state);
    return !python_will_raise();
}

static const int watched[] = {SIGINT, SIGALRM};
static struct sigaction handlers[2];
static _Atomic int signals_seen;
static int watchers;

static void count_signal(int number) {
    handlers[number == watched[1]].sa_handler(number);
    signals_seen++;
}

static void watch_signals(int change) {
    lock();
    watchers += change;
    for (int i = 0; i < 2; i++) {
        struct sigaction now;
        sigaction(watched[i], NULL, &now);
        if (now.sa_handler == count_signal) {
            if (!watchers) sigaction(watched[i], &handlers[i], NULL);
        } else if (watchers && now.sa_handler != SIG_DFL && now.sa_handler != SIG_IGN && !(now.sa_flags & SA_SIGINFO)) {
            handlers[i] = now;
            now.sa_handler = count_signal;
            sigaction(watched[i], &now, NULL);
        }
    }
    unlock();
}

static bool runs_backward(void) {
    char name[16] = "";
    pthread_getname_np(pthread_self(), name, sizeof name);
    return !strncmp(name, "pt_autograd", strlen("pt_autograd"));
}

double wait_seconds(struct wait *wait) {
    if (!wait->start) wait->start = monotonic_seconds();
    return monotonic_seconds() - wait->start;
}

bool wait_pause(struct wait *wait) {
    if (!wait->pause && (wait->watches_signals = runs_backward())) {
        wait->signals_before = signals_seen;
        watch_signals(1);
    }
    wait->pause = !wait->pause ? 20 : wait->pause < 2000 ? wait->pause + wait->pause / 4 : wait->pause;
    if (syscall(SYS_gettid) == getpid() && PYTHON(int, Py_IsInitialized) && PYTHON(int, Py_IsInitialized)())
        return pause_and_run_handlers(wait->pause);
    usleep(wait->pause);
    return !wait->watches_signals || signals_seen == wait->signals_before;
}

void wait_end(struct wait *wait) {
    if (wait->watches_signals) watch_signals(-1);
}
