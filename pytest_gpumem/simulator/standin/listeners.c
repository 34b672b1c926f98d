/* Calls into the value layer, which is there once torch is imported. Each takes the GIL, so no
 * lock may be held. Without it, all memory is known, and only large transfers are skipped. */
#include "standin.h"

/* Python functions, in the order of values/listeners.py. */
struct { void *note, *before_send, *before_receive, *absent_ranks, *captured, *before_work, *before_batch; } gpumem_listeners;

/* Read once: Python clears the listeners as it exits. */
#define LISTENER(name) __auto_type listener = gpumem_listeners.name

void values_note(const char *text) {
    LISTENER(note);
    if (listener) python_call(listener, "(y)", text);
}

enum knowledge values_before_send(const void *start, size_t size) {
    LISTENER(before_send);
    return listener ? python_call(listener, "(kk)", start, size) : size > copy_limit ? UNKNOWN : KNOWN;
}

bool values_before_receive(void *start, size_t size, enum knowledge knowledge) {
    LISTENER(before_receive);
    if (listener) return python_call(listener, "(kki)", start, size, knowledge);
    if (knowledge != KNOWN) fputs("pytest-gpumem: values skipped in NCCL\n", stderr);
    return knowledge != UNKNOWN;
}

void values_absent_ranks(void) {
    LISTENER(absent_ranks);
    if (listener) python_call(listener, "()");
}

bool values_captured(void *batch) {
    LISTENER(captured);
    return listener && python_call(listener, "(k)", batch);
}

void values_before_work(void) {
    LISTENER(before_work);
    if (listener) python_call(listener, "()");
}

void values_before_batch(void) {
    LISTENER(before_batch);
    if (listener) python_call(listener, "()");
}
