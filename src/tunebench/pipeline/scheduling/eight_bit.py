"""Whether a model can be tuned in an 8-bit math."""

from tunebench.errors import ConfigError
from tunebench.ir.graph import Graph
from tunebench.ir.precision import EIGHT_BIT, Math
from tunebench.lowering.file_scales import file_scales
from tunebench.lowering.trial_scales import as_measured
from tunebench.measure.quality import FEWEST_SAMPLES
from tunebench.pipeline.run import Run, RunModel
from tunebench.runtime.samples import read_samples

BORROWS_STEPS = "8 bits are tuned at the size of the samples, and other sizes borrow those steps"


def why_not_in(math: Math, graph: Graph, model: RunModel, run: Run) -> str | None:
    """Refuses the whole run where only samples are lacking, since the user can mend that."""
    if math not in EIGHT_BIT:
        return None
    if graph.state:
        return f"a decoder does not run in {math}; a quantised GGUF file is small in any other math"
    if not any(each.computes_in(math) == math for each in as_measured(graph, math).boundaries):
        return (
            f"none of its products or convolutions can take {math}; docs/eight-bit.md says which do"
        )
    if math == "int8" and file_scales(graph):
        return None
    file = model.settings.samples
    if not file and any(each.settings.samples for each in run.models if each.id == model.id):
        return BORROWS_STEPS
    if not file or len(read_samples(file, graph)[0]) < FEWEST_SAMPLES:
        raise ConfigError(_how_to_make_samples(math, graph, model))
    return None


def _how_to_make_samples(math: Math, graph: Graph, model: RunModel) -> str:
    shapes = {x.tensor.name: ", ".join(map(str, ["items", *x.shape])) for x in graph.inputs}
    listed = " and ".join(f"{name} [{shape}]" for name, shape in shapes.items())
    saving = "numpy.save('samples.npy', inputs)"
    if len(shapes) > 1:
        saving = "safetensors.numpy.save_file({name: array, ...}, 'samples.safetensors')"
    found = "one sample" if model.settings.samples else "no samples"
    return (
        f"{math} needs real inputs to calibrate its scales on, and {model.id} has {found}. Prepare "
        f"32 or more as for a call, {listed}, save them with {saving}, and pass that file as "
        "--samples. Half of them set the scales, and the others judge the result."
    )
