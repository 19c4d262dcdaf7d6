/* A plug-in from another release or, with OTHER_LAYOUT, from another build of this one. */
#include "cuda/plugin_api.h"

#ifdef OTHER_LAYOUT
const cuda_plugin halfstep_cuda_plugin = {HALFSTEP_VERSION, PLUGIN_LAYOUT + 1, NULL};
#else
const cuda_plugin halfstep_cuda_plugin = {"0.0.1", PLUGIN_LAYOUT, NULL};
#endif
