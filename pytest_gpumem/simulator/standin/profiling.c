/* CUPTI, through which torch.profiler follows the GPU. The real one crashes without a driver. This
 * one agrees to everything, and never has a record to hand over. */
#include "standin.h"

#define SUCCEEDS(name) int name(void) { return 0; }

int cuptiSubscribe(void **subscriber, void *callback, void *data) {
    static char token;
    *subscriber = &token;
    return 0;
}

int cuptiActivityPopExternalCorrelationId(int kind, uint64_t *id) {
    if (id) *id = 0;
    return 0;
}

/* CUPTI 13 is numbered after CUDA, and 26 is that of CUDA 12.8. */
int cuptiGetVersion(uint32_t *version) {
    *version = CUDART_VERSION >= 13000 ? CUDART_VERSION / 1000 * 10000 : 26;
    return 0;
}

int cuptiGetResultString(int status, const char **text) {
    *text = status ? "CUPTI call failed" : "CUPTI_SUCCESS";
    return 0;
}

int cuptiGetCallbackName(int domain, uint32_t id, const char **name) {
    enum { INVALID_PARAMETER = 1 }; /* which ends the list of names */
    return INVALID_PARAMETER;
}

SUCCEEDS(cuptiActivityDisable)
SUCCEEDS(cuptiActivityEnable)
SUCCEEDS(cuptiActivityEnableCudaEventDeviceTimestamps)
SUCCEEDS(cuptiActivityEnableDriverApi)
SUCCEEDS(cuptiActivityEnableRuntimeApi)
SUCCEEDS(cuptiActivityFlushAll)
SUCCEEDS(cuptiActivityPushExternalCorrelationId)
SUCCEEDS(cuptiActivityRegisterCallbacks)
SUCCEEDS(cuptiActivityRegisterTimestampCallback)
SUCCEEDS(cuptiActivitySetAttribute)
SUCCEEDS(cuptiEnableCallback)
SUCCEEDS(cuptiEnableDomain)
SUCCEEDS(cuptiFinalize)
SUCCEEDS(cuptiUnsubscribe)
