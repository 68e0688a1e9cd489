"""Why a row got its score: a share of it for each raw column."""
