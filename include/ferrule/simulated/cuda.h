/* Many sources include this from habit. The driver's own functions are not simulated. */
#include "cuda_runtime.h"
