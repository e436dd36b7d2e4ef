"""Why the CPU answered a run, with the cure. The usage record keeps these, or else the text of an error."""

from mxr_cache.system.errors import NotCached, one_line

COMPILING = "The program was not compiled yet. A compile goes on after the application ends, so just start it again."
COMPILED = "The CPU answered until the program was compiled. It is stored now, so there is nothing to do."
UNFINISHED = "A compile was begun, but stored nothing. The next start tries again, and `warm` shows what goes wrong."
FAILED = "The last compile failed: {}."
QUEUE_FULL = "Too many compiles were waiting already. A later run asks again, and `models` can leave models out."
NEW_SHAPES = "Those input shapes were new, and a shape is compiled from its second use. If they vary, pad or pin them."
CROWDED = "More input shapes are in use than programs stay loaded. Pad them to a few sizes, or raise `resident`."
NOT_STORED = "No program is stored for those shapes, and only_if_cached forbids a compile. Store one with `warm`."
NOT_PINNED_SIZE = "Those inputs do not have the sizes that `dims` pins. Change `dims`, or leave it out."
HIDDEN_BINDING = "IOBinding(session) hides its inputs, so it runs on the CPU. Use session.io_binding() for the GPU."
NO_NODE = "The provider took none of the model's nodes. Give every dimension in `dims`, or export other operators."
CPU_CHOSEN = "The CPU provider was asked for. Leave out `provider` to use the GPU."
LEFT_ALONE = "enable() left the session alone, so its runs are not counted: {}. Change that to use the GPU."


def of_error(error: Exception) -> str:
    return NOT_STORED if isinstance(error, NotCached) else f"{one_line(error)}."
