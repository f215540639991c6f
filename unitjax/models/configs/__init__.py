"""The options of each network. They import no JAX, so that --help is answered at once."""
