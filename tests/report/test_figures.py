from align_mol.report.figures import loops


def test_loops_are_told_from_prose():
    assert loops("Well. " + "I am so very sorry. " * 3)
    assert not loops("I am so very sorry. " * 2 + "Try to rest.")
