/* Calls into Python, in the middle of which Ctrl-C or pytest-timeout can raise an exception. */
#include "standin.h"
#include <stdarg.h>

static struct { void *type, *value, *traceback; } raised;

static int raise_again(void *unused) {
    PYTHON(void, PyErr_Restore)(raised.type, raised.value, raised.traceback);
    raised.type = NULL;
    return -1;
}

void python_raise_later(void) {
    PYTHON(void, PyErr_Fetch)(&raised.type, &raised.value, &raised.traceback);
    PYTHON(int, Py_AddPendingCall)(raise_again, NULL);
}

bool python_will_raise(void) { return raised.type; }

/* ctypes would print such an exception and drop it, and return garbage. Here the function is called
 * again, since the stand-in needs its answer, and the exception is raised back in the program. */
long python_call(void *function, const char *format, ...) {
    int state = PYTHON(int, PyGILState_Ensure)();
    va_list given;
    va_start(given, format);
    void *arguments = PYTHON(void *, Py_VaBuildValue)(format, given);
    va_end(given);
    void *result = PYTHON(void *, PyObject_CallObject)(function, arguments);
    void *type = NULL, *value, *traceback;
    if (!result) {
        PYTHON(void, PyErr_Fetch)(&type, &value, &traceback);
        result = PYTHON(void *, PyObject_CallObject)(function, arguments);
        if (!result) PYTHON(void, PyErr_WriteUnraisable)(function);
    }
    long answer = result && PYTHON(int, PyObject_IsTrue)(result) ? PYTHON(long, PyLong_AsLong)(result) : 0;
    PYTHON(void, Py_DecRef)(result);
    PYTHON(void, Py_DecRef)(arguments);
    if (type) {
        PYTHON(void, PyErr_Restore)(type, value, traceback);
        python_raise_later();
    }
    PYTHON(void, PyGILState_Release)(state);
    return answer;
}
