/* How a call says what went wrong. A `message` has HALFSTEP_MESSAGE_SIZE bytes, or is NULL. */
#ifndef HALFSTEP_STEP_MESSAGES_H
#define HALFSTEP_STEP_MESSAGES_H

#include "halfstep.h"

#define LIKE_PRINTF(format_at) __attribute__((cold, format(printf, (format_at), (format_at) + 1)))

/* A tensor's place in the caller's job. */
typedef struct origin {
    const char *name;
    size_t group, index;
} origin;

static inline void clear_message(char *message)
{
    if (message)
        message[0] = '\0';
}

/* Each sets the message and returns HALFSTEP_INVALID. The second starts it with the tensor. */
LIKE_PRINTF(2) halfstep_status halfstep_refuse(char *message, const char *format, ...);
LIKE_PRINTF(3)
halfstep_status halfstep_refuse_tensor(char *message, const origin *where, const char *format, ...);

enum { TENSOR_LABEL_SIZE = 192 };
void halfstep_label_tensor(char label[TENSOR_LABEL_SIZE], const origin *where);

halfstep_status halfstep_out_of_memory(char *message);

#endif
