import itertools

from grimp import ImportGraph

from scripts.import_circles import find_circle


def test_a_circle_through_a_package_is_found_in_the_order_of_its_imports():
    graph = ImportGraph()
    imports = [("p", "p.a"), ("p.a", "p.b")]
    for importer, imported in imports:
        graph.add_import(importer=importer, imported=imported)
    assert find_circle(graph) == []
    graph.add_import(importer="p.b", imported="p")
    circle = find_circle(graph)
    assert set(itertools.pairwise(circle)) == {*imports, ("p.b", "p")}
