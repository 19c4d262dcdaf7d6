/* A tensor is a chain of small objects, scattered between the buffers of other tensors. Waiting for
 * each link in turn takes several times as long as PyTorch's calls themselves, so a loop over
 * tensors asks for the links of later ones. These are hints: they read only inside live objects,
 * and where PyTorch or Python lays those out otherwise, only speed is lost. */
#ifndef HALFSTEP_BINDING_PREFETCH_H
#define HALFSTEP_BINDING_PREFETCH_H

#include "views.h"

/* GCC takes a function that only prefetches for one without effect, and drops calls to it. */
#define PREFETCHER static inline __attribute__((always_inline))

/* In the order that they are asked for. Each needs the one before it to have arrived. */
enum { LINK_DICT, LINK_DICT_TABLE, LINK_OBJECT, LINK_IMPL, LINK_PARTS, LINKS };
enum { TURNS_PER_LINK = 3, CACHE_LINE = 64, IMPL_BYTES = 176, DICT_TABLE_WORD = 4 };

/* A bit for the word of a TensorImpl that points to each. */
enum { PART_STORAGE = 1 << 2, PART_AUTOGRAD = 1 << 3, PART_VERSION = 1 << 5, PART_WORDS = 6 };

PREFETCHER void prefetch_bytes(const void *begin, size_t size)
{
    for (size_t offset = 0; offset < size; offset += CACHE_LINE)
        __builtin_prefetch((const char *)begin + offset);
    __builtin_prefetch((const char *)begin + size - 1);
}

PREFETCHER void prefetch_link(const viewer *v, PyObject *object, int link, unsigned parts)
{
    if (link == LINK_OBJECT) {
        prefetch_bytes(object, sizeof *object + sizeof(void *));
        return;
    }
    void *const *impl =
        v->impl_word && is_plain_tensor(v, object) ? ((void **const *)object)[v->impl_word] : NULL;
    if (impl && link == LINK_IMPL)
        prefetch_bytes(impl, IMPL_BYTES);
    for (unsigned word = 0; impl && link == LINK_PARTS && word < PART_WORDS; word++)
        if ((parts >> word & 1) && impl[word])
            prefetch_bytes(impl[word], CACHE_LINE);
}

/* The item whose link is due when a loop has reached `index`, or NULL. */
static inline PyObject *item_ahead(PyObject *list, Py_ssize_t index, int link)
{
    index += (Py_ssize_t)(LINKS - link) * TURNS_PER_LINK;
    return index < Py_SIZE(list) ? PyList_GetItem(list, index) : NULL;
}

PREFETCHER void prefetch_tensors(const viewer *v, PyObject *list, Py_ssize_t index, unsigned parts)
{
    for (int link = LINK_OBJECT; link < LINKS; link++) {
        PyObject *object = item_ahead(list, index, link);
        if (object)
            prefetch_link(v, object, link, parts);
    }
}

/* For a list of dicts whose values are tensors. */
PREFETCHER void prefetch_dicts(const viewer *v, PyObject *list, Py_ssize_t index, unsigned parts)
{
    for (int link = LINK_DICT; link < LINKS; link++) {
        PyObject *dict = item_ahead(list, index, link), *value = NULL;
        if (dict && link == LINK_DICT)
            prefetch_bytes(dict, (DICT_TABLE_WORD + 1) * sizeof(void *));
        else if (!dict || !PyDict_CheckExact(dict))
            continue;
        else if (link == LINK_DICT_TABLE)
            prefetch_bytes(((void *const *)dict)[DICT_TABLE_WORD], (size_t)2 * CACHE_LINE);
        else
            for (Py_ssize_t at = 0; PyDict_Next(dict, &at, NULL, &value);)
                prefetch_link(v, value, link, parts);
    }
}

#endif
