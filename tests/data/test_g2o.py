import gzip

import pytest
import torch

from vin.data.g2o import read_g2o
from vin.errors import InputError
from vin.geometry.pose_graph import chordal_start, optimise_pose_graph

EDGE = "EDGE_SE2 7 30 1 2 0.5 11 1 2 22 3 33\n"
TEXT = "VERTEX_SE2 30 4 5 0.6\nVERTEX_SE2 7 1 2 0.3\nFIX 30\n" + EDGE


@pytest.mark.parametrize("messy", [False, True])
def test_ids_are_ranked_and_yaw_comes_first(tmp_path, messy):
    path = tmp_path / ("graph.g2o.gz" if messy else "graph.g2o")
    untidy = ("\ufeff# note\n\n" + TEXT).replace(" ", "\t").replace("\n", "\r\n")
    path.write_bytes(gzip.compress(untidy.encode()) if messy else TEXT.encode())
    graph = read_g2o(path)
    assert graph.ids.tolist() == [7, 30]
    assert graph.poses.tolist() == [[[0.3, 1, 2], [0.6, 4, 5]]]
    assert graph.fixed.tolist() == [[False, True]]
    assert graph.edges.pairs.tolist() == [[[0, 1]]]
    assert graph.edges.first_from_second.tolist() == [[[0.5, 1, 2]]]
    assert graph.edges.information.tolist() == [[[[33, 2, 3], [2, 11, 1], [3, 1, 22]]]]


def test_a_graph_in_space_keeps_the_cost_that_g2o_gives_it(tmp_path):
    information = torch.eye(6).double() * torch.arange(1, 7) + 0.3
    upper = " ".join(map(str, information[tuple(torch.triu_indices(6, 6))].tolist()))
    vertices = "VERTEX_SE3:QUAT 0 0 0 0 0 0 0 1\nVERTEX_SE3:QUAT 1 1.1 2 2.8 0.01 0 -0.02 0.99975\nFIX 0 1\n"
    (tmp_path / "graph.g2o").write_text(f"{vertices}EDGE_SE3:QUAT 0 1 1 2 3 0 0 0 1 {upper}\n")
    graph, error = read_g2o(tmp_path / "graph.g2o"), torch.tensor([0.1, 0, -0.2, 0.01, 0, -0.02]).double()
    chi2 = optimise_pose_graph(graph.poses, graph.edges, fixed=graph.fixed).chi2
    assert chi2.item() == pytest.approx(float(error @ information @ error), rel=1e-4)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no EDGE_SE2"),
        (EDGE + "EDGE_SE3:QUAT 0 1\n", "line 2.*EDGE_SE3"),
        ("VERTEX_SE3:QUAT 0 1 2 3 0 0 0 0\n", "line 1.*quaternion"),
        ("EDGE_SE2 0 1 1 0 0\n", "needs 11"),
        (EDGE.replace("0.5", "nan"), "finite"),
        (EDGE.replace("22", "-22"), "line 1.*negative eigenvalue"),
        (TEXT + "VERTEX_SE2 7 0 0 0\n", "repeated"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, text, message):
    (tmp_path / "graph.g2o").write_text(text)
    with pytest.raises(InputError, match=message):
        read_g2o(tmp_path / "graph.g2o")


@pytest.mark.parametrize(("name", "optimum"), [("intel", 45.005), ("MIT", 41.163), ("manhattan", 3549.037)])
def test_the_known_optima_are_reached_with_default_options(recording, name, optimum):
    graph = read_g2o(recording(f"g2o/{name}.g2o"))
    solution = optimise_pose_graph(chordal_start(graph.edges, len(graph.ids)), graph.edges)
    assert solution.converged.all()
    torch.testing.assert_close(solution.chi2.sum().item(), optimum, rtol=1e-3, atol=0)
