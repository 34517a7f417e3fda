"""Has Inductor compute once what a block computes several times, such as the rounded input of Q, K and V."""

from torch import fx
from torch._functorch.compile_utils import fx_graph_cse
from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files


class CSEPass(CustomGraphPass):
    """torch's own pass, which never merges two results. That pass returns a new graph, and Inductor wants an edit."""

    def __call__(self, graph: fx.Graph) -> None:
        originals = {node.name: node for node in graph.nodes}
        kept = {originals[node.name]: node for node in fx_graph_cse(graph).nodes}
        for original, node in kept.items():
            original.args = fx.map_arg(node.args, lambda each: originals[each.name])
            original.kwargs = fx.map_arg(node.kwargs, lambda each: originals[each.name])
        for original in reversed(originals.values()):
            if original not in kept:
                graph.erase_node(original)

    def uuid(self) -> bytes:
        return get_hash_for_files((__file__,))
