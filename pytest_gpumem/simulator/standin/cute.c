/* The two calls of the CuTe DSL's runtime that its archive lacks; see build.cute_runtime. */
#include <stdint.h>

typedef void raise_in_python(const char *kind, const char **parts, int32_t count);

static void report(raise_in_python *raise) {
    const char *text = "a CUDA call of a CuTe DSL kernel failed on the simulated GPU";
    raise("RuntimeError", &text, 1);
}

void CuteDSLRT_TVMFFISetRaisedCudaError(raise_in_python *raise, ...) { report(raise); }
void CuteDSLRT_TVMFFISetRaisedCudaLaunchError(raise_in_python *raise, ...) { report(raise); }
