"""A small taxonomy of object terms, which covers COCO's classes and the most frequent ones of Visual Genome."""

from typing import NamedTuple


class Synset(NamedTuple):
    synonyms: frozenset[str]
    hyponyms: frozenset[str]  # Direct hyponyms only. The relation must have no cycle.


# Each entry is "synonyms: hyponyms;". Terms are singular and have at most two words, which a hyphen joins.
_SYNSET_TEXT = """
    person human someone somebody individual: man woman child adult teenager player athlete rider worker skier surfer
        skateboarder skater snowboarder swimmer runner hiker climber dancer singer musician performer artist chef cook
        baker waiter officer soldier firefighter doctor nurse farmer teacher student passenger pedestrian spectator
        onlooker tourist traveler shopper customer vendor driver pilot photographer coach referee umpire friend parent
        crowd audience family couple team folk;
    man guy gentleman dude male: businessman policeman fireman fisherman cowboy groom father dad husband;
    woman lady female: businesswoman policewoman waitress bride mother mom wife;
    child kid youngster: boy girl baby toddler son daughter;
    baby infant; teenager teen youth; officer cop; bicyclist cyclist;
    player: batter hitter catcher pitcher goalie goalkeeper;
    rider: biker motorcyclist bicyclist jockey;

    vehicle: car truck bus motorcycle;
    bicycle bike: tricycle;
    car automobile: van minivan taxi suv sedan jeep hatchback convertible limousine;
    taxi cab taxicab;
    motorcycle motorbike motor-bike motor-cycle bike: scooter moped dirt-bike dirtbike;
    airplane aeroplane plane aircraft: jet airliner jetliner biplane seaplane;
    bus: minibus double-decker trolley;
    train: locomotive tram trolley streetcar subway monorail train-car train-engine steam-engine;
    truck lorry: pickup firetruck fire-engine van;
    boat: ship sailboat speedboat motorboat rowboat tugboat canoe kayak yacht ferry barge raft gondola;
    traffic-light traffic-signal stoplight stop-light;
    fire-hydrant hydrant; stop-sign; parking-meter meter; bench;

    animal: bird cat dog horse sheep cow elephant bear zebra giraffe;
    pet: cat dog;
    livestock: horse sheep cow;
    bird: seagull pigeon dove duck goose swan parrot parakeet owl eagle hawk crow sparrow hummingbird heron pelican
        flamingo penguin ostrich peacock rooster hen;
    seagull gull;
    cat feline kitty: kitten tabby;
    dog canine doggy: puppy hound terrier retriever labrador poodle bulldog beagle collie husky pug chihuahua dachshund
        dalmatian greyhound spaniel corgi rottweiler pit-bull german-shepherd;
    puppy pup;
    horse: pony foal colt stallion mare;
    sheep: lamb ram ewe goat;
    cow cattle: bull calf ox steer heifer;
    bear: cub panda grizzly polar-bear grizzly-bear;
    elephant; zebra; giraffe; rabbit bunny;

    bag: backpack handbag suitcase;
    backpack back-pack rucksack knapsack; umbrella parasol; handbag purse; tie necktie: bowtie;
    suitcase suit-case luggage baggage: briefcase;
    frisbee disc; ski; snowboard snow-board; kite; skateboard skate-board; surfboard surf-board;
    board: snowboard skateboard surfboard;
    sports-ball ball: baseball football basketball volleyball softball;
    baseball-bat bat; baseball-glove glove mitt; tennis-racket racket racquet;

    bottle; wine-glass wineglass glass: goblet; cup: mug teacup glass; bowl;
    utensil silverware cutlery: fork knife spoon;
    food: fruit vegetable dessert sandwich hot-dog pizza;
    fruit: banana apple orange; vegetable veggie: broccoli carrot; dessert pastry: donut cake;
    orange: tangerine clementine; sandwich: burger sub panini; burger hamburger: cheeseburger;
    hot-dog hotdog: chili-dog; donut doughnut; cake: cupcake cheesecake;

    furniture: chair couch bed dining-table;
    seat: chair bench couch;
    chair: armchair stool recliner highchair; couch sofa settee: loveseat love-seat futon;
    potted-plant houseplant plant; bed; dining-table table; toilet commode: urinal toilet-bowl toilet-seat;
    tv television television-set tv-set: monitor; laptop: computer macbook; mouse; keyboard;
    screen: tv laptop;
    remote remote-control controller: wiimote;
    cell-phone cellphone mobile-phone phone: smartphone iphone;
    appliance: microwave oven toaster refrigerator;
    microwave microwave-oven; oven stove; sink washbasin; refrigerator fridge;
    book: novel textbook paperback; clock; vase; scissors shears;
    toy: teddy-bear;
    teddy-bear teddybear teddy stuffed-bear stuffed-animal;
    hair-drier hair-dryer hairdryer blow-dryer dryer; toothbrush tooth-brush;

    shirt: t-shirt tshirt blouse jersey; jacket coat; pants trousers: jeans; hat: cap beanie;
    shoe: sneaker boot sandal; eyeglasses spectacles: sunglasses;
    road street roadway; sidewalk pavement; ocean sea; rock stone: boulder; rug carpet; bush shrub;
    building: house church skyscraper; tree: palm pine oak; flower blossom: rose tulip daisy sunflower;
    photo photograph picture; trash-can garbage-can trashcan; faucet tap; counter countertop; curtain drape
"""

# Compounds that are not a hyponym of their last word.
_IDIOMATIC_COMPOUND_TEXT = """
    hot-dog corn-dog chili-dog prairie-dog sea-horse rocking-horse gummy-bear flower-bed truck-bed river-bed
    dvd-player cd-player record-player mp3-player water-pitcher cake-batter oven-mitt power-plant cable-car train-car
    toilet-bowl cutting-board bulletin-board stained-glass magnifying-glass pit-bull snow-man gingerbread-man zip-tie
    railroad-tie
"""

# In "NOUN of X", the object is X.
_COLLECTIVE_NOUN_TEXT = """
    group bunch pair couple herd flock pack crowd family team lot number variety assortment row line stack pile set
    piece slice
"""

# In "NOUN X", where X is a term too, the object is X: "baby elephant", "orange cat", "baseball player".
_ATTRIBUTIVE_NOUN_TEXT = """
    baby adult male female mother orange baseball football basketball volleyball softball frisbee glass computer pet toy
"""


def _parse_terms(text: str) -> frozenset[str]:
    return frozenset(term.replace("-", " ") for term in text.split())


def _parse_synset(entry: str) -> Synset:
    synonyms, _, hyponyms = entry.partition(":")
    return Synset(_parse_terms(synonyms), _parse_terms(hyponyms))


SYNSETS = tuple(map(_parse_synset, _SYNSET_TEXT.split(";")))
IDIOMATIC_COMPOUNDS = _parse_terms(_IDIOMATIC_COMPOUND_TEXT)
ATTRIBUTIVE_NOUNS = _parse_terms(_ATTRIBUTIVE_NOUN_TEXT)
COLLECTIVE_NOUNS = _parse_terms(_COLLECTIVE_NOUN_TEXT)
