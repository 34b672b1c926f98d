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
