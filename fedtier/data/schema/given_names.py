"""Common given names in Latin letters. Those that are also words, months or places, such as Mark, are left out."""

_NAMES = """
aaron abdul abdullah abigail adam adrian ahmad ahmed aisha akira alan albert alberto alejandro alessandro alex alexander
alexandra alexei alfred ali alice alicia alison amanda amelia amir amit amy ana andrea andreas andrei andrew angela anil
anita ann anna anne anthony antonio arjun arthur ashley barbara ben benjamin betty bob brandon brenda brian bruno carl
carla carlos carmen carol caroline catherine charles charlie chiara chloe chris christina christine christopher claire
clara claudia cynthia daniel daniela dave david deborah deepak dennis diana diane diego dmitri donald donna dorothy
douglas edward elena elizabeth ella emily emma eric erik erin ethan eva fatima felix fernando fiona francesca francesco
francisco fred gabriel gary george giovanni giulia giuseppe gregory hannah hans harry hassan heather helen henry hiroshi
hugo hussein ian ibrahim igor ingrid irene irina isaac isabel isabella ivan jacob jacques james jane janet jason javier
jean jeffrey jennifer jeremy jessica jim joan joao joe johann john jonas jonathan jorge jose joseph joshua josé joão
juan judith julia julie justin jürgen karen karl kate katherine kathleen kenji kenneth kevin kimberly klaus kwame larry
lars laura lauren liam linda lisa luca lucas lucia lucy luis lukas manuel marco margaret maria marie mario marta martha
martin mary maría matteo matthew megan mehmet melissa mia michael michel michelle miguel mike mohamed mohammad mohammed
monica muhammad mustafa nancy natalia natasha nathan nicholas nicole nina noah olga oliver olivia omar pablo pamela
paolo patricia patrick paul paula pedro peter philip pierre piotr priya rachel rafael rahul raj rajesh ravi rebecca
ricardo richard robert roberto ronald ruth ryan sabine samantha samuel sandra sanjay sara sarah scott sean sergei sharon
simon sophia sophie stefan stephanie stephen steve steven sunil susan svetlana takashi teresa thomas timothy tom tyler
ursula vincent vladimir walter wei william wolfgang yuki yusuf zoe
"""
GIVEN_NAMES = frozenset(_NAMES.split())
