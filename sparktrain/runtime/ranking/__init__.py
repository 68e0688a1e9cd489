"""`Model.top_k`: each query's best candidates, by the dot products of two towers."""
