/* Loops over all of an optimizer's parameters, which every step makes and Python is too slow for.
 */
#include "prefetch.h"

/* same_objects(a, b): whether two lists hold the same objects, which it does not touch. */
static PyObject *same_objects(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *a = NULL, *b = NULL;
    if (!PyArg_ParseTuple(args, "O!O!", &PyList_Type, &a, &PyList_Type, &b))
        return NULL;
    bool same = Py_SIZE(a) == Py_SIZE(b);
    for (Py_ssize_t i = 0; same && i < Py_SIZE(a); i++)
        same = PyList_GetItem(a, i) == PyList_GetItem(b, i);
    return PyBool_FromLong(same);
}

/* look_up(dict, keys): [dict.get(key) for key in keys]. Hashing a tensor calls Python, so this
 * hashes only the keys that are not in the dict's own order. */
static PyObject *look_up(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *dict = NULL, *keys = NULL, *next_key = NULL, *next_value = NULL;
    if (!PyArg_ParseTuple(args, "O!O!", &PyDict_Type, &dict, &PyList_Type, &keys))
        return NULL;
    const Py_ssize_t count = Py_SIZE(keys);
    PyObject *values = PyList_New(count);
    for (Py_ssize_t i = 0, at = 0; values && i < count; i++) {
        PyObject *key = PyList_GetItem(keys, i), *value = NULL;
        Py_ssize_t after = at;
        if (PyDict_Next(dict, &after, &next_key, &next_value) && next_key == key) {
            at = after;
            value = next_value;
        } else if (key) {
            value = PyDict_GetItemWithError(dict, key);
        }
        if (!value && PyErr_Occurred())
            Py_CLEAR(values);
        else
            PyList_SetItem(values, i, Py_NewRef(value ? value : Py_None));
    }
    return values;
}

static PyObject *attribute(PyObject *object, PyObject *name)
{
    if (!object || object == Py_None)
        return Py_XNewRef(object);
    PyObject *value = PyObject_GetAttr(object, name);
    if (value || !PyErr_ExceptionMatches(PyExc_AttributeError))
        return value;
    PyErr_Clear();
    Py_RETURN_NONE;
}

/* attributes(source, tensors, name): [getattr(t, name, None) for t in tensors]. */
static PyObject *attributes(PyObject *Py_UNUSED(module), PyObject *args)
{
    viewer v;
    PyObject *source = NULL, *tensors = NULL, *name = NULL;
    if (!PyArg_ParseTuple(args, "OO!U", &source, &PyList_Type, &tensors, &name) ||
        open_viewer(source, -1, &v) < 0)
        return NULL;
    const Py_ssize_t count = Py_SIZE(tensors);
    PyObject *values = PyList_New(count);
    for (Py_ssize_t i = 0; values && i < count; i++) {
        prefetch_tensors(&v, tensors, i, PART_AUTOGRAD | PART_VERSION);
        PyObject *value = attribute(PyList_GetItem(tensors, i), name);
        if (!value || PyList_SetItem(values, i, value) < 0)
            Py_CLEAR(values);
    }
    return values;
}

/* with_gradients(source, parameters, grads): the parameters whose gradient is not None. They are
 * prefetched for a loop of PyTorch's. */
static PyObject *with_gradients(PyObject *Py_UNUSED(module), PyObject *args)
{
    viewer v;
    PyObject *source = NULL, *parameters = NULL, *grads = NULL;
    if (!PyArg_ParseTuple(args, "OO!O!", &source, &PyList_Type, &parameters, &PyList_Type,
                          &grads) ||
        open_viewer(source, -1, &v) < 0)
        return NULL;
    PyObject *chosen = PyList_New(0);
    for (Py_ssize_t i = 0; chosen && i < Py_SIZE(parameters) && i < Py_SIZE(grads); i++) {
        prefetch_tensors(&v, parameters, i, PART_AUTOGRAD | PART_VERSION);
        if (PyList_GetItem(grads, i) != Py_None &&
            PyList_Append(chosen, PyList_GetItem(parameters, i)) < 0)
            Py_CLEAR(chosen);
    }
    return chosen;
}

int add_list_functions(PyObject *module)
{
    static PyMethodDef functions[] = {
        {"same_objects", same_objects, METH_VARARGS, NULL},
        {"look_up", look_up, METH_VARARGS, NULL},
        {"attributes", attributes, METH_VARARGS, NULL},
        {"with_gradients", with_gradients, METH_VARARGS, NULL},
        {NULL, NULL, 0, NULL},
    };
    return PyModule_AddFunctions(module, functions);
}
