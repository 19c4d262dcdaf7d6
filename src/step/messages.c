#include "step/messages.h"

#include <stdarg.h>
#include <stdio.h>

halfstep_status halfstep_refuse(char *message, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    if (message)
        (void)vsnprintf(message, HALFSTEP_MESSAGE_SIZE, format, arguments);
    va_end(arguments);
    return HALFSTEP_INVALID;
}

void halfstep_label_tensor(char label[TENSOR_LABEL_SIZE], const origin *where)
{
    if (where->name)
        (void)snprintf(label, TENSOR_LABEL_SIZE, "group %zu, \"%.150s\"", where->group,
                       where->name);
    else
        (void)snprintf(label, TENSOR_LABEL_SIZE, "group %zu, tensor %zu", where->group,
                       where->index);
}

halfstep_status halfstep_refuse_tensor(char *message, const origin *where, const char *format, ...)
{
    char label[TENSOR_LABEL_SIZE], problem[HALFSTEP_MESSAGE_SIZE];
    halfstep_label_tensor(label, where);
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(problem, sizeof problem, format, arguments);
    va_end(arguments);
    return halfstep_refuse(message, "%s: %s", label, problem);
}

halfstep_status halfstep_out_of_memory(char *message)
{
    (void)halfstep_refuse(message, "out of memory for the context's tables.");
    return HALFSTEP_NO_RESOURCES;
}
