"""A text file gives the graph that its author meant, or a warning that names the way to it."""

import hypothesis
import numpy as np
import pytest
from graph_files import arcs, both_ways, edges_of
from hypothesis import strategies as st

import fusedmm as fm
from fusedmm._io import collecting, sources

PATH = "".join(f"{k} {k + 1}\n" for k in range(12))


def lines(text):
    return text.replace(" / ", "\n") + "\n"


@pytest.mark.parametrize(
    ("content", "wanted"),
    [
        ("from,to,source / x,y,web", "x y"),
        ("source,sender,receiver / web,x,y", "x y"),
        ("caller,callee,start,end / x,y,900,905", "x y"),
        ("trip_id,bike_id,start,end / 1,77,x,y / 2,78,y,z", "x y, y z"),
        ("person,friend,since,weight / x,y,1999,2 / y,z,2001,3", "x y 2, y z 3"),
        ("My little graph / 1 2 / 2 3", "1 2, 2 3"),
        ("Friendships / 1 2 5 / 2 3 6", "1 2 5, 2 3 6"),
        ("My graph / 1 2 3 / 2 3 4", "1 2 3, 2 3 4"),
        ("Friendships,, / ,, / from,to,weight / id,id,kg / 1,2,5 / 2,3,6", "1 2 5, 2 3 6"),
        ("a,b / (id),(id) / 1,2 / 2,3", "1 2, 2 3"),
        ("Who knows whom / source,target / x,y / y,z", "x y, y z"),
        ("person,club / x,1 / y,1", "x 1, y 1"),
        ('"X","V1","V2" / 1,5,6 / 2,6,7', "5 6, 6 7"),
        ('"","V1","V2" / "1",5,6 / "2",6,7', "5 6, 6 7"),
        ('"V1" "V2" / "1" 5 6 / "2" 6 7', "5 6, 6 7"),
        ("from,to / 1,5,6 / 2,6,7", "5 6, 6 7"),
        ("from\tto\tweight / 1\tx\ty\t3 / 2\ty\tz\t4", "x y 3, y z 4"),
        (",0,1 / 0,5,6 / 1,6,7", "5 6, 6 7"),
        ("Unnamed: 0,a,b,weight / 0,5,6,2 / 1,6,7,3", "5 6 2, 6 7 3"),
        ("4 3 / 20 21 / 21 22 / 22 23", "20 21, 21 22, 22 23"),
        ("3 2 / 1 2 5 / 2 3 6", "1 2 5, 2 3 6"),
        ("3 3 2 / 1 2 / 2 3", "1 2, 2 3"),
        ("3 / 1 2 / 2 3", "1 2, 2 3"),
        ("source,target / #cats,pets / pets,shop", "#cats pets, pets shop"),
        ("source,target / #a,#b / %c,#b", "#a #b, %c #b"),
        ("source,target / 1,2 / #2,3 / # so, then / 2,4", "1 2, 2 4"),
        ("from,to / 1,2 / from,to / 2,3", "1 2, 2 3"),
        ("from,to,weight / x,y,2 / from,to,weight / y,z,3", "x y 2, y z 3"),
        ("from,to,weight / name,name,km / a,b,2 / b,c,3", "a b 2, b c 3"),
        ("0,1 / ann,bob / bob,cy", "ann bob, bob cy"),
        ("0,1,2 / a,b,3 / b,c,4", "a b 3, b c 4"),
        ("gene,disease / TP53,cancer / MYC,cancer", "TP53 cancer, MYC cancer"),
        # No line is dropped on a guess.
        ("a b {} / b #c {} / #c d {}", "a b, b #c, #c d"),
        ("#c d / a #c / # a note / #note", "#c d, a #c"),
        ("#made by hand / a b 1 / b c 2", "a b, b c 2"),
        ("#some words / a b / b c", "a b, b c"),
        ("EGFR,KRAS / TP53,MDM2 / MDM2,CDK4", "EGFR KRAS, TP53 MDM2, MDM2 CDK4"),
        ("TP53,MDM2 / MYC,JUN / JUN,FOS", "TP53 MDM2, MYC JUN, JUN FOS"),
        ("A1,A2 / B1,B2 / B2,B3", "A1 A2, B1 B2, B2 B3"),
        ("source,target / source,target / target,sink", "source target, target sink"),
        # Nor is a weight.
        ("source,target,count / a,b,1 / a,b,1 / a,b,1", "a b 3"),
        ("x y 5 / x y 1 / y y 1 / y y 1", "x y 6, y y 2"),
        ("x y 2 / y x 3 / x y 1", "x y 3"),
        ("x y / x y / y x", "x y"),
        ("x y {} / x y {}", "x y"),
        ("% sym positive / 1 2 / 1 2 / 2 1 / 2 3", "1 2 3, 2 3"),
        ("Var1,Var2,Freq / x,y,3 / y,z,4", "x y 3, y z 4"),
        ("protein1 protein2 combined_score / p q 490", "p q 490"),
        ("a,b,tripCount / x,y,4", "x y 4"),
        (":START_ID,:END_ID,weight:float,:TYPE / x,y,2.5,KNOWS", "x y 2.5"),
        ("x y {'capacity': 3}", "x y 3"),
        ("source,target,Value / x,y,high / y,z,low", "x y, y z"),
        ("x y 1700000000 / y z 1700000128", "x y, y z"),
        ("x,y,2020-01-31 / y,z,2020-02-01 09:00", "x y, y z"),
        ("x y 3 1700000000 / y z 4 1700000128", "x y 3, y z 4"),
        # The nodes, and how they are spelt.
        ("from,to / 1.0,2 / 2.0,3 / 1,3", "1 2, 2 3, 1 3"),
        ("1e+05 2 / 100000 3 / 2 3", "100000 2, 100000 3, 2 3"),
        ("exporter,year,importer / US,2001,UK / FR,2002,DE", "US UK, FR DE"),
        ("giver,year,taker / US,2001,UK / UK,2002,DE", "US UK, UK DE"),
        ("year,seller,buyer / 2001,US,UK / 2002,UK,FR", "US UK, UK FR"),
        ("subject,predicate,object / x,knows,y / y,likes,z", "x y, y z"),
        ("userId,movieId,rating / 1,2,5 / 2,1,4", "userId:1 movieId:2 5, userId:2 movieId:1 4"),
        (":START_ID(Person),:END_ID(Film) / 1,1 / 2,1", "Person:1 Film:1, Person:2 Film:1"),
        (":START_ID(Person),:END_ID(Person) / 1,2 / 2,3", "1 2, 2 3"),
        # Fields and numbers.
        ("from|to|weight / x|y|2 / y|z|3", "x y 2, y z 3"),
        ("x | y / y | z", "x y, y z"),
        ("gi|1 gi|2 / gi|2 gi|3", "gi|1 gi|2, gi|2 gi|3"),
        ('x,y,"1,250.5" / y,z,"1,250"', "x y 1250.5, y z 1250"),
        ("x y 1,250.5", "x y 1250.5"),
        ("x;y;1.250 / y;z;1.250,5 / z;w;0.125", "x y 1250, y z 1250.5, z w 0.125"),
        ("0,1,0 / 1,0,1 / 0,1,0", "0 1, 1 2"),
        ("0 2 0 0 0 / 2 0 1 0 0 / 0 1 0 1 0 / 0 0 1 0 1 / 0 0 0 1 0", "0 1 2, 1 2, 2 3, 3 4"),
        ("x;y;z / 0;1,5;0 / 1,5;0;1 / 0;1;0", "x y 1.5, y z"),
        (",x,y,z / x,0,2, / y,2,0,1 / z,,1,0", "x y 2, y z"),
        (",0,1,2 / 0,0,1,0 / 1,1,0,1 / 2,0,1,0", "0 1, 1 2"),
        ('"x" "y" / "x" 0 3 / "y" 3 0', "x y 3"),
        (",p,q,r / x,1,0,2 / y,0,1,0", "x p, x r 2, y q"),
        ("1 2 3 / 2 3 4 / 3 4 5", "1 2 3, 2 3 4, 3 4 5"),
        ("Source,Target,Type,Weight / x,y,Undirected,2", "x y 2"),
        ("0 1 {} / 1 2 {}", "0 1, 1 2"),
        ("x y {'weight': 2, 'kind': 'k'} / y z {'kind': \"'weight': 9\"}", "x y 2, y z"),
        ("# by NetworkX / x,y,{'weight': np.float64(2.5), 'more': {'weight': 1}}", "x y 2.5"),
        ("#node1\tnode2\tnode1_id\tscore / x\ty\t9606.x\t0.5", "x y 0.5"),
        ("sep=, / x,y / y,z", "x y, y z"),
        ("sep=| / from|to / x|y", "x y"),
        ("user_id,friend_id / 1,2 / 2,3", "1 2, 2 3"),
        ("x y 5 / y x 5", "x y 5"),
        ('"V1","V2" / "Y1","Y2" / "Y2","Y3"', "Y1 Y2, Y2 Y3"),
        ('"a" "b" / "1" 5 6 / "2" 6 7', "5 6, 6 7"),
        ('"from" "to" / "3" "x" "y" / "1" "y" "z"', "x y, y z"),
        ('"","V1","V2","V3" / "1",0,1,0 / "2",1,0,1 / "3",0,1,0', "1 2, 2 3"),
        (",u,v / e1,1,2 / e2,2,3", "1 2, 2 3"),
        ("source,target / a,b / #TODO check these, please / b,c", "a b, b c"),
        ("source,target / #_cats,pets", "#_cats pets"),
        ("# edges from to / a b 2 / b c 3", "a b 2, b c 3"),
        ("userId,movieId,rating,timestamp / 1,7,5,1700000000", "1 7 5"),
    ],
)
def test_clean_files_give_no_warning(read, content, wanted):
    A, nodes = read(lines(content))
    assert edges_of(A, nodes) == both_ways(wanted)
    assert sorted(nodes) == sorted({node for edge in arcs(wanted) for node in edge})


@pytest.mark.parametrize(
    ("content", "guessed", "options", "wanted"),
    [
        ("mentor,pupil / x,y / y,z", "mentor pupil, x y, y z", {"header": True}, "x y, y z"),
        ("Edges 2024 / 1 2 / 2 3", "Edges 2024, 1 2, 2 3", {"header": True}, "1 2, 2 3"),
        ("Mentor,Pupil / Ann,Bob / Cy,Di", None, {"header": True}, "Ann Bob, Cy Di"),
        ("source target / source x", "source target, source x", {"header": True}, "source x"),
        ("3 2 / 0 1 / 1 2", "3 2, 0 1, 1 2", {"header": True}, "0 1, 1 2"),
        ("from,to / x,y / from,to / y,z", "x y, from to, y z", {"missing": ["from"]}, "x y, y z"),
        ("a,b,start,end / x,y,2020-01-01,9:00", "x y", {"columns": [0, 1]}, None),
        ("from,to,source,target / x,y,web,ads", "web ads", {"columns": [0, 1]}, "x y"),
        ("from,to / 1,2,5 / 2,3,1 / 3,1,2", None, {"columns": [1, 2]}, None),
        ("u,v,paid / x,y,3 / y,z,4", "x y 3, y z 4", {"columns": [0, 1]}, "x y, y z"),
        ("u,v,paid / x,y,3 / y,z,NA", "x y, y z", {"columns": [0, 1]}, None),
        ("x y 1999 / y z 2001", "x y 1999, y z 2001", {"columns": [0, 1]}, "x y, y z"),
        ("a,b,start,end / x,y,900,905", "x y", {"columns": ["start", "end"]}, "900 905"),
        ("a,b,c / 1,5,6 / 2,6,7", "5 6, 6 7", {"columns": [0, 1]}, "1 5, 2 6"),
        ("from,to / #N/A,2 / 1,2", "#N/A 2, 1 2", {"missing": ["#N/A"]}, "1 2"),
        ("from,to / x,NA / y,NA / x,y", "x NA, y NA, x y", {"missing": ["NA"]}, "x y"),
        ("1 2 / 2 3 / 3 4 / 4 #REF!", None, {"missing": ["#REF!"]}, "1 2, 2 3, 3 4"),
        ("x y / #cats y", "x y, #cats y", {"comments": "#"}, "x y"),
        ("#cats,y / x,y", "x y, #cats y", {"comments": "#"}, "x y"),
        ("from,to / x,y / #x,z", "x y, #x z", {"comments": "#"}, "x y"),
        ("from,to / 1.0,2 / 2.0,x / x,y", None, {"merge_ids": True}, "1.0 2, 2 x, x y"),
        ("x,e\u0301 / \xe9,y / x,y", None, {"merge_ids": True}, "x e\u0301, e\u0301 y, x y"),
        ("from,to / x,y\xa0 / y,z", None, {"merge_ids": False}, None),
        ("from,to / x,\u200by / y,z", None, {"merge_ids": False}, None),
        ("boss_id,aide_id / 1,2 / 2,3", None, {"bipartite": False}, "1 2, 2 3"),
        ("0 1 1 / 2 0 1 / 1 2 0", None, {"format": "edgelist"}, "0 1, 2 0, 1 2 0"),
    ],
)
def test_a_guess_names_the_option_that_settles_it(read, content, guessed, options, wanted):
    (option,) = options
    with pytest.warns(fm.GraphFileWarning) as caught:
        found = edges_of(*read(lines(content)))
    assert any(f"set {option} (--" in str(each.message) for each in caught)
    assert caught[0].filename.endswith("conftest.py")
    assert guessed is None or found == both_ways(guessed)
    settled = edges_of(*read(lines(content), **options))
    assert settled == (found if wanted is None else both_ways(wanted))


def test_a_first_line_goes_only_if_it_surely_counts_the_others(read):
    with pytest.warns(fm.GraphFileWarning, match="could be counts"):
        assert read("13 12\n" + PATH)[0].nnz == 26
    clique = "".join(f"{u} {v}\n" for v in range(1, 7) for u in range(1, v))
    assert edges_of(*read("6 15\n" + clique)) == edges_of(*read(clique))


def test_a_name_may_start_with_a_mark_and_a_space(read):
    assert read(lines("source,target / % cover,rain"))[1] == ["% cover", "rain"]


@pytest.mark.parametrize(
    ("content", "options", "wanted"),
    [
        ("x y 5 / y x 2 / y z 1", {}, "x y 5, y x 2, y z"),
        ("x y 5 / y x 2", {"directed": False}, "x y 7, y x 7"),
        ("x y 5 / y x 2", {"duplicates": "max"}, "x y 5, y x 5"),
        ("% sym posweighted / 1 2 5 / 2 1 2", {}, "1 2 7, 2 1 7"),
        ("# Directed, weighted / x y 2", {}, "x y 2"),
        ("# A directed network of trust / x y", {}, "x y"),
        ("# directed: false / x y", {}, "x y, y x"),
        ("# Not directed / x y", {}, "x y, y x"),
    ],
)
def test_direction(read, content, options, wanted):
    assert edges_of(*read(lines(content), **options)) == arcs(wanted)


def test_gephi_says_which_edges_are_arcs(read):
    content = lines(
        "Source,Target,Type,Weight / x,y,Directed,2 / y,x,Directed,5 / y,z,Undirected,1"
    )
    assert edges_of(*read(content)) == arcs("x y 2, y x 5, y z, z y")
    assert edges_of(*read(content, directed=False, duplicates="sum")) == both_ways("x y 7, y z")


def test_bipartite_graphs_have_their_sources_first(read):
    A, nodes = read("% bip unweighted\n1 1\n2 1\n1 2\n")
    assert nodes == ["source:1", "source:2", "target:1", "target:2"]
    assert A.toarray().tolist() == [[0, 0, 1, 1], [0, 0, 1, 0], [1, 1, 0, 0], [1, 0, 0, 0]]
    A, nodes = read("x p\ny p\n", bipartite=True, directed=True)
    assert (nodes, edges_of(A, nodes)) == (["x", "y", "p"], arcs("x p, y p"))


def test_the_nodes_of_a_networkx_grid(read):
    assert read("(0, 0) (0, 1) {}\n(0, 1) (1, 1) {}\n")[1] == ["(0, 0)", "(0, 1)", "(1, 1)"]


@hypothesis.given(
    st.integers(0, 99), st.sampled_from(["last", "sum", "max", None]), st.booleans(), st.booleans()
)
@hypothesis.settings(
    max_examples=20, suppress_health_check=list(hypothesis.HealthCheck), deadline=None
)
def test_repeats_merge_alike_while_a_file_is_read(read, monkeypatch, seed, how, directed, weighs):
    monkeypatch.setattr(sources, "CHUNK_BYTES", 2**13)
    monkeypatch.setattr(collecting, "_FIRST_LOOK", 100)
    rows, wanted = np.random.default_rng(seed).integers(1, 9, size=(30_000, 3)).astype(str), {}
    usual, directed = "sum" if weighs else "last", directed or (how is None and weighs)
    merge = {"last": lambda _, new: new, "sum": float.__add__, "max": max}[how or usual]
    for u, v, w in rows.tolist():
        for ends in {(u, v), (u, v) if directed else (v, u)}:
            wanted[ends] = merge(wanted.get(ends, 0.0), float(w) if weighs else 1.0)
    content = "".join(" ".join(row[: 2 + weighs]) + "\n" for row in rows.tolist())
    assert edges_of(*read(content, duplicates=how, directed=directed)) == wanted


@pytest.mark.parametrize(
    ("cell", "decimal", "weight"),
    [("1,5", None, 1.5), ("1,250", ",", 1.25), ("1,250", ".", 1250), ("1.250", ",", 1250)],
)
def test_a_tables_commas_follow_the_rule_for_weights(read, cell, decimal, weight):
    table = lines(f";x;y;z / x;0;{cell};0 / y;0;0;2 / z;0;0;0")
    assert edges_of(*read(table, decimal=decimal)) == arcs(f"x y {weight}, y z 2")


def test_a_tables_comma_that_could_mark_thousands_is_refused(read):
    with pytest.raises(ValueError, match=r"line 2 has the weight '1,250'.*set decimal"):
        read(lines(";x;y;z / x;0;1,250;0 / y;0;0;2 / z;0;0;0"))


def test_a_tables_bad_cell_is_named(read):
    with pytest.raises(ValueError, match="line 3 of the matrix has 'n/a'"):
        read(lines(",x,y,z / x,0,1,0 / y,1,0,n/a / z,0,1,0"))


def test_a_name_on_one_side_of_a_table_gives_a_warning(read):
    table = lines(",x,y / x,0,1 / y,2,0 / Total,2,1")
    with pytest.warns(fm.GraphFileWarning, match="'Total' was read as a node.*bipartite"):
        read(table)
    assert read(table, bipartite=False)[1] == ["x", "y", "Total"]


def test_ids_that_a_spreadsheet_has_rounded_give_a_warning(read):
    edges = lines("from,to / 1.23457E+11,2.5E+11 / 1.23457E+11,9.87654E+11")
    with pytest.warns(fm.GraphFileWarning, match=r"'1.23457E\+11'.*rounded"):
        read(edges)
    assert len(read(edges, merge_ids=False)[1]) == 3
