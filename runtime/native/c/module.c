/* The Python binding: kernels as callables over buffers, and memory that is reused. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <string.h>

#include "interface.h"
#include "os.h"

/* Reused memory. Fresh pages cost a fault each, which for large tensors rivals the kernels. */

enum { SPARE_SLOTS = 512, SPARE_BYTES = 1 << 30 };

typedef struct {
    void *data;
    Py_ssize_t size;
} Memory;
typedef struct {
    PyObject_HEAD
    Memory memory;
} Block;

static Memory spare[SPARE_SLOTS]; /* oldest first; the GIL guards these */
static int spare_count;
static Py_ssize_t spare_bytes;

static Memory take_spare(int slot) {
    Memory memory = spare[slot];
    memmove(&spare[slot], &spare[slot + 1], (size_t)(--spare_count - slot) * sizeof(Memory));
    spare_bytes -= memory.size;
    return memory;
}

static void release_block(PyObject *self) {
    Memory memory = ((Block *)self)->memory;
    if (spare_count == SPARE_SLOTS) free_aligned(take_spare(0).data);
    spare[spare_count++] = memory;
    spare_bytes += memory.size;
    while (spare_bytes > SPARE_BYTES) free_aligned(take_spare(0).data);
    PyObject *type = (PyObject *)Py_TYPE(self);
    PyObject_Free(self);
    Py_DECREF(type);
}

static int view_block(PyObject *self, Py_buffer *view, int flags) {
    Memory memory = ((Block *)self)->memory;
    return PyBuffer_FillInfo(view, self, memory.data, memory.size, 0, flags);
}

static PyType_Slot block_slots[] = {
    {Py_tp_dealloc, release_block}, {Py_bf_getbuffer, view_block}, {0, NULL}};
static PyType_Spec block_spec = {"quantir.Block", sizeof(Block), 0,
                                 Py_TPFLAGS_DISALLOW_INSTANTIATION, block_slots};
static PyTypeObject *block_type;

static PyObject *allocate(PyObject *module, PyObject *argument) {
    Memory memory = {NULL, PyLong_AsSsize_t(argument)};
    if (memory.size < 0) return PyErr_Occurred() ? NULL : PyErr_NoMemory();
    /* The block released last is the likeliest to be in a cache still. */
    for (int slot = spare_count - 1; slot >= 0 && !memory.data; slot--)
        if (spare[slot].size >= memory.size && spare[slot].size / 2 <= memory.size)
            memory = take_spare(slot);
    if (!memory.data) {
        /* As much is given back as is taken, so that keeping blocks does not raise the peak. */
        for (Py_ssize_t kept = spare_bytes - memory.size; spare_count && spare_bytes > kept;)
            free_aligned(take_spare(0).data);
        memory.size += smaller(memory.size / 16, PY_SSIZE_T_MAX - memory.size); /* caches grow */
        memory.data = allocate_aligned(CACHE_LINE, (size_t)memory.size + 1);
        if (!memory.data) return PyErr_NoMemory();
    }
    Block *block = PyObject_New(Block, block_type);
    if (block) block->memory = memory;
    else free_aligned(memory.data);
    return (PyObject *)block;
}

/* Kernels */

typedef struct {
    const Kernel *kernel;
    int64_t threads, count;
} Call;

/* `self` is the tuple (kernel's address, threads) that `bind` made. */
static Call call_of(PyObject *self) {
    return (Call){PyLong_AsVoidPtr(PyTuple_GetItem(self, 0)),
                  PyLong_AsLong(PyTuple_GetItem(self, 1))};
}

/* Any stride would do along an axis of size 1. Kernels expect that of a dense array. */
static void tidy(Tensor *t) {
    for (int64_t axis = t->rank - 1, next = t->itemsize; axis >= 0; axis--) {
        if (t->shape[axis] == 1) t->strides[axis] = next;
        next = t->strides[axis] * t->shape[axis];
    }
}

static bool describe(const Py_buffer *view, Tensor *t) {
    if (view->ndim > MAX_RANK || !view->buf) return false;
    t->data = view->buf;
    t->itemsize = view->itemsize;
    t->rank = view->ndim;
    t->writable = !view->readonly;
    for (int axis = 0; axis < view->ndim; axis++) {
        t->shape[axis] = view->shape[axis];
        t->strides[axis] = view->strides[axis];
    }
    tidy(t);
    return true;
}

static PyObject *call(PyObject *self, PyObject *const *arguments, Py_ssize_t count) {
    if (count > MAX_OPERANDS) return PyErr_Format(PyExc_ValueError, "too many operands");
    const Kernel *kernel = call_of(self).kernel;
    int threads = (int)call_of(self).threads;
    Py_buffer views[MAX_OPERANDS];
    Tensor operands[MAX_OPERANDS];
    int held = 0;
    Status status = NULL;
    for (int index = 0; index < MAX_OPERANDS && !status; index++) {
        operands[index].data = NULL;
        if (index >= count || arguments[index] == Py_None) continue;
        if (PyObject_GetBuffer(arguments[index], &views[held], PyBUF_STRIDES)) status = "no buffer";
        else if (!describe(&views[held++], &operands[index])) status = UNSUITED;
    }
    if (!status) {
        Py_BEGIN_ALLOW_THREADS
        status = run_kernel(kernel, operands, threads);
        Py_END_ALLOW_THREADS
    }
    while (held) PyBuffer_Release(&views[--held]);
    if (PyErr_Occurred()) return NULL;
    if (!status || status == UNSUITED) return PyBool_FromLong(!status);
    return PyErr_Format(PyExc_ValueError, "native kernel %s: %s", kernel->name, status);
}

static PyObject *bind(PyObject *module, PyObject *arguments) {
    static PyMethodDef method = {"kernel", (PyCFunction)(void (*)(void))call, METH_FASTCALL, NULL};
    const char *set_name, *name;
    int threads;
    if (!PyArg_ParseTuple(arguments, "ssi", &set_name, &name, &threads)) return NULL;
    const Kernel *kernel = NULL;
    for (int index = 0; instruction_set(index); index++)
        if (strcmp(instruction_set(index)->name, set_name) == 0)
            kernel = find_kernel(instruction_set(index), name);
    if (!kernel) return PyErr_Format(PyExc_ValueError, "no kernel %s for %s here", name, set_name);
    PyObject *self = Py_BuildValue("Ni", PyLong_FromVoidPtr((void *)kernel), threads);
    PyObject *function = self ? PyCFunction_New(&method, self) : NULL;
    Py_XDECREF(self);
    return function;
}

#include "tape.h"

static PyObject *instruction_sets(PyObject *module, PyObject *unused) {
    PyObject *names = PyList_New(0);
    for (int index = 0; names && instruction_set(index); index++) {
        PyObject *name = PyUnicode_FromString(instruction_set(index)->name);
        if (!name || PyList_Append(names, name)) Py_CLEAR(names);
        Py_XDECREF(name);
    }
    return names;
}

/* The lists of interface.h, each as its names with spaces between, and its constants. */
static PyObject *interface(PyObject *module, PyObject *unused) {
#define NAME(name) #name " "
#define OPCODE_NAME(name, cycles, result) #name " "
#define SLOT_NAME(name, itemsize, rank, flags) #name " "
    static const char *const lists[][2] = {
        {"Traits", TRAITS(NAME)},
        {"Method", METHODS(NAME)},
        {"Storage", STORAGES(NAME)},
        {"Slot", SLOTS(SLOT_NAME)},
        {"Settings", SETTING_FIELDS(NAME) WINDOW_FIELDS(NAME)},
        {"Requantization", REQUANTIZATION_ROWS(NAME)},
        {"WideRow", WIDE_ROWS(NAME)},
        {"Fold", FOLDS(NAME)},
        {"Elements", ELEMENTS(NAME)},
        {"Opcode", OPERATIONS(OPCODE_NAME)},
    };
#define CONSTANT(name) #name, (int)name
    PyObject *constants =
        Py_BuildValue("{sisisisisisisisi}", CONSTANT(AXES), CONSTANT(MAX_NUMBERS),
                      CONSTANT(MAX_RANK), CONSTANT(WINOGRAD_DEPTH), CONSTANT(EXACT_TAPS),
                      CONSTANT(ROUNDED_CHUNK), CONSTANT(MAX_INPUTS), CONSTANT(MAX_REGISTERS));
    PyObject *names = PyDict_New();
    for (size_t index = 0; names && index < sizeof lists / sizeof *lists; index++) {
        PyObject *text = PyUnicode_FromString(lists[index][1]);
        if (!text || PyDict_SetItemString(names, lists[index][0], text)) Py_CLEAR(names);
        Py_XDECREF(text);
    }
    return Py_BuildValue("NN", names, constants);
}

static PyMethodDef methods[] = {
    {"allocate", allocate, METH_O, NULL},
    {"bind", bind, METH_VARARGS, NULL},
    {"encode", encode, METH_VARARGS, NULL},
    {"replay", replay, METH_VARARGS, NULL},
    {"instruction_sets", instruction_sets, METH_NOARGS, NULL},
    {"interface", interface, METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};

PyMODINIT_FUNC PyInit__kernels(void) {
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_kernels", .m_size = -1,
                                     .m_methods = methods};
    block_type = (PyTypeObject *)PyType_FromSpec(&block_spec);
    return block_type ? PyModule_Create(&definition) : NULL;
}
