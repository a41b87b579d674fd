"""The stated limits. Each is well above real use; past one, the refusal is immediate. docs/limits.md lists them."""

MAX_K = 100_000
MAX_LEVELS = 16
MAX_ANCHORS_PER_CELL = 256
MAX_ANCHORS = 1 << 26  # per image, over all levels
MAX_STRIDE = 4096
MAX_CLASSES = 32_768
MAX_BATCH = 1024
MAX_SIDE = 32_768
MAX_PIXELS = 150_000_000  # per photo
MAX_TEXT_BYTES = 4 << 20  # a spec, config, class list or a model's metadata
MAX_CONFIG_DEPTH = 32  # of nesting within a file, and of a chain of base files
MAX_CONFIG_VALUES = 50_000  # in one YAML file, with its aliases expanded
MAX_ANNOTATION_BYTES = 1 << 30
MAX_TENSOR_VALUES = 1 << 30  # in the inputs that one .safetensors or .npz file holds
