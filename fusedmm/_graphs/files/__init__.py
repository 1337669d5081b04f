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
Edge lists
    ``edge_lists``    the reader, which calls the rest of these
    ``dialect``       finds the delimiter and the comments
    ``hashtags``      tells a comment from an edge that starts with # or %
    ``heading``       finds the lines above the edges
    ``first_line``    decides about the first line once the whole file is read
    ``columns``       finds the columns of the nodes and the weight
    ``vocabulary``    knows what the names in a header mean
    ``attributes``    reads the dictionaries at the ends of NetworkX's lines
    ``tables``        parses one piece of the file
    ``commas``        parses numbers that have commas
    ``collecting``    numbers the nodes as the pieces are parsed
Other formats
    ``dense_tables``  a matrix written out cell by cell
    ``matrix_files``  Matrix Market, .npz and MATLAB
    ``line_formats``  METIS, DIMACS, SIF and Pajek
    ``libraries``     those that NetworkX and pandas read
    ``frames``        a DataFrame or a NetworkX graph in memory
Classes and output
    ``labels``        reads the nodes' classes
    ``vector_files``  writes vectors as word2vec text, CSV or .npz
    ``writing``       writes a file so that it appears whole or not at all
"""
