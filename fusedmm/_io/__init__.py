"""Reads graphs from files and from other libraries, and writes their vectors.

From a source to a matrix
    ``reading``       `read_graph`
    ``options``       its options, and the account of how a file was read
    ``sources``       opens a path or a file, and unpacks it
    ``text``          decodes it into pieces of whole lines
    ``formats``       detects the format, and calls its reader
    ``edges``         turns numbered edges into a graph's matrix
    ``matrices``      turns a stored matrix into one
    ``spellings``     finds ids that are spelt in two ways, or that mark a missing value
Tables of text
    ``tables``        finds the delimiter and splits the lines, for edges and for labels
    ``header``        the ordered rules that find the lines above the data
    ``columns``       finds the columns of the nodes and the weight
    ``vocabulary``    knows what the names in a header mean
    ``comments``      tells a comment from an edge that starts with # or %
    ``numbers``       reads numbers, whatever marks their decimals and thousands
    ``attributes``    reads the dictionaries at the ends of NetworkX's lines
    ``edge_lists``    reads a table as edges
    ``collecting``    numbers their nodes, a piece at a time
    ``dense_tables``  reads a table as a matrix of cells
    ``labels``        reads a table as the nodes' classes
Other formats
    ``matrix_files``  Matrix Market, .npz and MATLAB
    ``line_formats``  METIS, DIMACS, SIF, LGL and adjacency lists
    ``pajek``         Pajek's networks and projects
    ``xml_formats``   GraphML and GEXF
    ``libraries``     those that NetworkX and pandas read
    ``frames``        a DataFrame or a NetworkX graph in memory
Output
    ``vector_files``  writes vectors as word2vec text, CSV or .npz
    ``writing``       writes a file so that it appears whole or not at all
"""
