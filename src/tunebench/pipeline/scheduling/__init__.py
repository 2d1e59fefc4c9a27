"""Works out which jobs a run needs."""
