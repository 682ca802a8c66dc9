//! Where ggml's tables keep each function. The API's number does not tell, so the tables are measured.

use std::ptr::NonNull;

use super::{Api, Backend, Buffer, BufferType, Device, Graph, Tensor};

/// Longer than any of ggml's structs that begin with a table.
const WORDS: usize = 32;
/// `sizeof(struct ggml_object)`
const OBJECT_BYTES: usize = 32;

/// One of ggml's structs, as words. A zero is a function that is not offered.
pub struct Table(pub [usize; WORDS]);

impl Table {
    pub fn of(members: &[(usize, usize)]) -> Self {
        let mut words = [0; WORDS];
        members.iter().for_each(|&(place, value)| words[place] = value);
        Self(words)
    }

    /// ggml keeps registries, devices and buffer types for as long as the process lives.
    pub fn leak(self) -> NonNull<usize> {
        NonNull::from(Box::leak(Box::new(self.0))).cast()
    }
}

/// Places are in words from a struct's start.
#[derive(Clone, Copy)]
pub struct Layout {
    pub api_version: usize,
    pub alignment: usize,
    pub is_host: usize,
    /// The first members after each table: a buffer type's device, a buffer's type, and a backend's device.
    pub type_device: usize,
    pub buffer_type: usize,
    pub backend_device: usize,
    /// A buffer's optional ways to copy, which would get past `set_tensor` and `get_tensor`.
    pub bulk_copies: &'static [usize],
    /// A graph may have nodes that are not to be computed.
    pub selects_nodes: bool,
}

const GGML_0_9: Layout = Layout {
    api_version: 2,
    alignment: 2,
    is_host: 5,
    type_device: 6,
    buffer_type: 9,
    backend_device: 15,
    bulk_copies: &[],
    selects_nodes: false,
};
const GGML_0_12: Layout = Layout { buffer_type: 11, backend_device: 17, bulk_copies: &[6, 7], ..GGML_0_9 };
const GGML_1_0: Layout = Layout {
    api_version: 3,
    alignment: 3,
    is_host: 7,
    type_device: 8,
    buffer_type: 14,
    bulk_copies: &[6, 7, 11, 12],
    ..GGML_0_12
};

impl Layout {
    /// Places in a device.
    pub const NEW_BACKEND: usize = 5;
    pub const DEVICE_REGISTRY: usize = 15;

    /// In a buffer type, after the alignment and the largest size.
    pub const fn tensor_size(&self) -> usize {
        self.alignment + 2
    }

    pub const fn copy_async(&self) -> usize {
        self.backend_device - 10
    }

    pub const fn compute(&self) -> usize {
        self.backend_device - 4
    }

    pub const fn optimize(&self) -> usize {
        self.backend_device - 1
    }

    /// The tested layout that this ggml has, or else what is strange in it.
    pub fn learn(api: &Api, selects_nodes: bool) -> Result<Self, String> {
        // SAFETY: a registry begins with the API's number.
        let version = ((api.backend_reg_count)() > 0)
            .then(|| unsafe { (api.backend_reg_get)(0).0.cast::<i32>().read() } as usize);
        if let Some(version) =
            version.filter(|version| !(GGML_0_9.api_version..=GGML_1_0.api_version).contains(version))
        {
            return Err(format!("backend API {version}, and ftgen knows 2 and 3"));
        }
        // An accessor reads one member, so on a struct of numbers it returns that member's place.
        let mut numbers: [usize; 2 * WORDS] = std::array::from_fn(|place| place);
        let numbers = NonNull::from(&mut numbers).cast();
        let found = [
            (api.backend_buft_get_device)(BufferType(numbers)).map_or(0, |device| device.0.addr().get()),
            (api.backend_buffer_get_type)(Buffer(numbers)).0.addr().get(),
            (api.backend_get_device)(Backend(numbers)).0.addr().get(),
        ];
        let plain = (api.backend_dev_backend_reg)(Device(numbers)).0.addr().get() == Self::DEVICE_REGISTRY
            && (api.tensor_overhead)() == size_of::<Tensor>() + OBJECT_BYTES;
        let fits = |known: &Self| {
            [known.type_device, known.buffer_type, known.backend_device] == found
                && version.is_none_or(|version| version == known.api_version)
                && known.has_its_functions_in_place(api)
        };
        let known = [GGML_0_9, GGML_0_12, GGML_1_0].into_iter().find(fits).filter(|_| plain);
        known
            .map(|known| Self { selects_nodes, ..known })
            .ok_or_else(|| format!("a layout that ftgen does not know ({found:?})"))
    }

    /// Calls through tables in which only the expected place answers 1.
    fn has_its_functions_in_place(&self, api: &Api) -> bool {
        extern "C" fn right() -> usize {
            1
        }
        extern "C" fn wrong() -> usize {
            0
        }
        let answers = |place: usize, call: &dyn Fn(NonNull<usize>) -> bool| {
            let mut table = [wrong as *const () as usize; WORDS];
            table[place] = right as *const () as usize;
            call(NonNull::from(&mut table).cast())
        };
        answers(self.alignment, &|table| (api.backend_buft_get_alignment)(BufferType(table)) == 1)
            && answers(self.is_host, &|table| (api.backend_buft_is_host)(BufferType(table)))
            && answers(self.compute(), &|table| (api.backend_graph_compute_async)(Backend(table), Graph(table)) == 1)
    }
}
