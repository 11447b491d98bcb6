# Model-written texts. Editing one makes every run measure it again.

# What users' own cases tend to miss.
stress:
  space-before-digits: "Steps:\n\n1. Open the box\n\n2. Plug it in, and wait  30 s\n\t45 at most"
  code: "def area(r):\n    if r <= 0:\n\t\treturn None\n    return 3.14159 * r**2  # m^2\r\n"
  scripts-and-emoji: "Grüße, café! Привет. 你好。مرحبا 👍🏽"
  special-tokens: "Stop at <|im_end|> or </s>, not at <|eot_id|> , <eos> or<|endoftext|> ."
  chat-turns:
    - {role: user, content: "Name a fruit. "}
    - {role: assistant, content: "A pear."}
    - {role: user, content: "And\nanother?"}

# The varied texts on end, cut to this many tokens.
long:
  past-256-tokens: 300
  past-1024-tokens: 1100

# No two start alike, so their rounding errors are independent, as those of templated cases are not.
varied:
  - The ferry left the harbour an hour late because a lorry had stalled on the ramp, and by the time we reached the
    island the only bus had gone, so we carried our bags up the hill in the rain.
  - Whisk three eggs with a spoonful of cold water, pour them into foaming butter, and keep the pan moving until the
    curds are barely set. Add the herbs last, or they will turn grey and bitter.
  - A glacier moves partly by sliding over its bed and partly by creeping under its own weight. Meltwater that finds
    its way down through cracks can speed it up for days at a time in early summer.
  - Tenants must give written notice before altering any fixture, and the landlord may withhold consent only on
    reasonable grounds, which shall be stated within fourteen days of the request being received at the usual address.
  - My grandmother kept bees behind the chapel and claimed that she could tell from their hum whether thunder was
    coming. She was wrong about half of the time, which never shook her faith in them.
  - To rotate the logs, rename the current file, signal the daemon so that it opens a new one, and compress the old
    copy on the following night, when nothing can still be writing to it.
  - Shares in the shipping group fell sharply after it warned that fuel costs would wipe out most of this quarter's
    profit. Analysts had expected a modest rise, helped by strong demand on Pacific routes.
  - With ten minutes left the visitors brought on a second striker, and the gamble paid off when a deflected cross
    looped over the keeper. The home crowd had already started drifting towards the exits.
  - Patients who reported dizziness on standing were asked to drink more water and to halve the evening dose. Two weeks
    later most had improved, although a few still needed a different drug altogether.
  - Suppose that there were only finitely many such numbers. Multiply them all together and add one; the result leaves
    a remainder when divided by each of them, and so we have reached a contradiction.
  - Dear Ms Okafor, thank you for sending the drawings so promptly. We like the larger kitchen, but worry that the
    staircase now blocks the light from the hall. Could we talk it over on Thursday?
  - Nobody in the village remembered who had built the tower, or why its only door stood twelve feet above the ground.
    Children dared each other to touch the wall at dusk and then ran home shrieking.
  - Most sparrows feed their chicks on insects even though the adults live on seeds, so a tidy garden without aphids
    or caterpillars may hold plenty of birds in winter and none that breed in spring.
  - In the slow movement the cello takes over the tune while the violins pluck a hesitant accompaniment. Early critics
    found it shapeless, yet it is now the part that audiences come to hear.
  - Honestly the tent was fine until the wind got up, then one pole snapped and the zip jammed. Customer service sent a
    spare quickly, so three stars, but I would not take it up a mountain.
  - When the canal opened, coal that had come by packhorse halved in price within a year. Mills sprang up along the
    banks, and the old market town upstream slowly lost its trade and its young people.
