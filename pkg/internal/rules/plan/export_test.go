package plan

// Walk is for the tests that need input/config, which imports this package.
var Walk = walk
